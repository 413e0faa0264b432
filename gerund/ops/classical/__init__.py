"""The operators of ai.onnx.ml. Where ONNX is vague, they do as ONNX Runtime does."""

from gerund.ops.classical import categories, features, predictors

OPERATORS = (*categories.OPERATORS, *features.OPERATORS, *predictors.OPERATORS)
