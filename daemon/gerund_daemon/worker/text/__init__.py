"""Text to tokens and back, and embeddings. Imported only for a model that has a tokenizer."""
