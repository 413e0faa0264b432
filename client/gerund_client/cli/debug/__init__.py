"""The parts of `gectl dump`, `overflow`, `compare` and `profile`."""
