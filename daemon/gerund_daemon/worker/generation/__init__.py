"""Text generation with continuous batching; see docs/generation.md."""
