"""Subscriptions to a model's tensors, and the store of overflow reports."""
