"""What the Open Inference Protocol means, for the fronts that carry it."""
