"""gerundd: serves compiled models, each from a worker process of its own."""
