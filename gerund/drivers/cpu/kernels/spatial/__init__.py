"""Kernels over images: convolution, pooling and resizing, mostly on channels-last tensors."""
