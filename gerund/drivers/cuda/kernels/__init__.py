"""Families of device kernels. Each has `supports(node)` and a `CudaKernel`."""
