"""Matrix products, and the register tile that attention and convolutions share with them."""
