"""`gectl`, the command line."""
