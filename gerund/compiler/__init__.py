"""ONNX import and the passes."""

from gerund.compiler.pipeline import compile_model
from gerund.graph.pass_driver import PassReport

__all__ = ["PassReport", "compile_model"]
