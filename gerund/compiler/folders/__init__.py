"""Model folders, as onnxruntime-genai, optimum and sentence-transformers write them."""
