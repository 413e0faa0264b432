"""The default driver: kernels generated for the host CPU, replayed by a native thread pool."""
