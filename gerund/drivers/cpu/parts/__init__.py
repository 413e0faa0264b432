"""What kernels are built from: loops over tensors, expressions and elementary functions."""
