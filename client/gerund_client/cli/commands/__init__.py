"""One module per `gectl` command, imported only when that command runs."""
