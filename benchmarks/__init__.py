"""Benchmarks of Gerund beside its peers. `python -m benchmarks` runs the main table."""
