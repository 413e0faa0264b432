"""How a predictor's raw scores become its outputs."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gerund.graph import Array, Node
from gerund.ops.core.rules import choice

# In the order in which ONNX Runtime numbers them for TreeEnsemble. ONNX's text swaps 1 and 2.
TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")
# SOFTMAX_ZERO leaves out the scores that are nearer to 0 than this.
NEGLIGIBLE = 1e-7
# The constant of Winitzki's approximation to the inverse of erf, which ONNX Runtime's PROBIT uses.
WINITZKI = 0.147

Mirror: TypeAlias = Literal["complement", "negation"]


@dataclass(frozen=True)
class Decision:
    columns: int
    # One of `TRANSFORMS`, or "SIGN" for 1 where a score is positive and -1 elsewhere.
    transform: str = "NONE"
    # A lone score s stands for two classes, as [1 - s, s] or [-s, s] before the transform.
    mirror: Mirror | None = None
    # The second class wins where this column exceeds this number. None picks the highest score.
    split: tuple[int, float] | None = None

    @property
    def width(self) -> int:
        return 2 if self.mirror else self.columns

    def winners(self, scores: Array) -> Array:
        if self.split:
            return (scores[:, self.split[0]] > self.split[1]).astype(np.intp)
        return np.asarray(scores.argmax(1))

    def transformed(self, scores: Array) -> Array:
        if self.mirror:
            scores = np.hstack([1 - scores if self.mirror == "complement" else -scores, scores])
        match self.transform:
            case "LOGISTIC":
                return logistic(scores)
            case "SOFTMAX" | "SOFTMAX_ZERO":
                powers = np.exp(scores - scores.max(1, keepdims=True))
                if self.transform == "SOFTMAX_ZERO":
                    powers[np.abs(scores) <= NEGLIGIBLE] = 0
                return np.asarray(powers / powers.sum(1, keepdims=True))
            case "PROBIT":
                return _probit(scores)
            case "SIGN":
                return np.where(scores > 0, 1.0, -1.0)
        return scores


def logistic(scores: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-scores)))


def _probit(shares: Array) -> Array:
    centred = 2 * shares.astype(np.float64) - 1
    logarithm = np.log1p(-centred * centred)
    middle = 2 / (np.pi * WINITZKI) + logarithm / 2
    half_square = np.sqrt(middle * middle - logarithm / WINITZKI) - middle
    return np.asarray(np.copysign(np.sqrt(2 * half_square), centred))


def post_transform(node: Node) -> str:
    return choice(node, "post_transform", *TRANSFORMS)


def for_columns(columns: int, transform: str) -> Decision:
    """A score for each class or target. Only PROBIT applies to a single one."""
    return Decision(columns, transform if columns > 1 or transform == "PROBIT" else "NONE")


def for_two_classes(transform: str, mirror: Mirror, threshold: float = 0.0) -> Decision:
    """One score for both. LOGISTIC takes it as log odds, and the softmaxes do not apply."""
    return Decision(
        1,
        transform if transform in ("LOGISTIC", "PROBIT") else "NONE",
        "negation" if transform == "LOGISTIC" else mirror,
        (0, threshold),
    )
