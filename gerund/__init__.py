"""Gerund's engine. Names load on first use, so that a client starts without numpy."""

from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gerund.errors import GerundError
    from gerund.graph import Graph
    from gerund.graph.builder import GraphBuilder
    from gerund.session import Session

__all__ = ["GerundError", "Graph", "GraphBuilder", "Session"]

_HOMES = MappingProxyType(
    {
        "GerundError": "gerund.errors",
        "Graph": "gerund.graph",
        "GraphBuilder": "gerund.graph.builder",
        "Session": "gerund.session",
    }
)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gerund' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
