"""Spreading a graph over several devices, and proving that requests can share a batch.

`choice` picks a cut for each node, `rewrite` builds one rank's graph from those, `cost` compares
the strategies, and `rows` uses the same cut rules for batching.
"""
