"""The worker's side of dumps and of the overflow guard."""
