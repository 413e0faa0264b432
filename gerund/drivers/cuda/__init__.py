"""The `cuda` driver: one NVIDIA GPU."""
