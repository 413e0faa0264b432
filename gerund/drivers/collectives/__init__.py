"""Collective tasks, and the transports that carry them between ranks."""
