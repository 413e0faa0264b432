"""The graph IR, its builder and the pass driver."""

from gerund.graph.builder import GraphBuilder
from gerund.graph.dims import Dim, NotStatic, Shape, Symbol, format_shape, is_static
from gerund.graph.dtypes import Array, DType
from gerund.graph.ir import Graph, Layout, Node, Value

__all__ = [
    "Array",
    "DType",
    "Dim",
    "Graph",
    "GraphBuilder",
    "Layout",
    "Node",
    "NotStatic",
    "Shape",
    "Symbol",
    "Value",
    "format_shape",
    "is_static",
]
