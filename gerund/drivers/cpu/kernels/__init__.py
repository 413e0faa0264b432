"""The native kernels, a module per family."""
