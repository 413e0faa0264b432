"""Converts a float32 ONNX model to float16 or int8, as far as a tolerance allows."""
