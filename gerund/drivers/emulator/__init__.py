"""A strict device in numpy that reports races, unwritten reads and deadlocks."""
