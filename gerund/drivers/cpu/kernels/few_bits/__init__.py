"""Kernels for weights of two, four or eight bits that have a scale for every block."""
