"""The protocols. A front turns bytes into a call, and an answer into bytes."""
