"""Kernels for the predictors of ai.onnx.ml. Each lane of a vector works on a row of its own."""
