"""ONNX import and the passes."""

from gerund.compiler.pipeline import ModelSource, compile_model

__all__ = ["ModelSource", "compile_model"]
