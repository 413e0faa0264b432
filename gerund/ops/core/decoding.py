"""Keeps what an operator makes of attributes that are too large to read in every run."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

from gerund.graph import Node

_Decoded = TypeVar("_Decoded")


def once_per_node(decode: Callable[[Node], _Decoded]) -> Callable[[Node], _Decoded]:
    """An operator has at most one such function, whose result a node's copies share.

    If the type rule calls it, a `ValueError` from it refuses the model at load.
    """

    @wraps(decode)
    def decoded(node: Node) -> _Decoded:
        if node.decoded is None:
            node.decoded = decode(node)
        return cast(_Decoded, node.decoded)

    return decoded
