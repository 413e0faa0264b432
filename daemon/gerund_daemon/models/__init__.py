"""The models that the daemon has: the store, loads, swaps and restarts."""
