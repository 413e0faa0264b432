"""A rough time for one rank's graph, good only for comparing strategies."""

import math
from collections.abc import Mapping, Sequence

from gerund.graph import Dim, Graph, Symbol, Value
from gerund.lower.cut.rewrite import RankGraph
from gerund.lower.planned import shape_only_nodes
from gerund.ops.collectives import is_collective

_FLOPS_PER_SECOND = 60e9
_MEMORY_BYTES_PER_SECOND = 20e9
_LINK_BYTES_PER_SECOND = 2e9
_LINK_SECONDS = 100e-6
_ASSUMED_SIZE = 128


def assumed_sizes(graph: Graph, shapes: Mapping[str, Sequence[int]], count: int) -> dict[str, int]:
    """What `shapes` says of each symbol; otherwise a batch has one row for each rank."""
    sizes: dict[str, int] = {}
    for value in graph.inputs:
        for dim, size in zip(value.shape or (), shapes.get(value.name, (count,)), strict=False):
            if isinstance(dim, Symbol) and dim.factor:
                sizes[dim.factor] = size
    return sizes


def estimate_seconds(part: RankGraph, sizes: Mapping[str, int], count: int) -> float:
    known = dict(sizes)

    def size(dim: Dim) -> int:
        if not isinstance(dim, Symbol):
            return dim
        terms = dim.terms.items()
        return sum(n * math.prod(known.get(f, _ASSUMED_SIZE) for f in term) for term, n in terms)

    def elements(value: Value) -> int:
        return math.prod(map(size, value.shape or ()))

    for units, own in part.shares.items():
        known[str(own.factor)] = -(-size(units) // count)
    seconds, planned = 0.0, shape_only_nodes(part.graph)
    for node in part.graph.nodes():
        values = [value for value in (*node.inputs, *node.outputs) if value and value.dtype]
        nbytes = [elements(value) * value.dtype.itemsize for value in values if value.dtype]
        if is_collective(node):
            # An AllReduce scatters the partial sums and then gathers the totals.
            trips = 2 if node.op_type == "AllReduce" else 1
            seconds += _LINK_SECONDS + trips * max(nbytes) / _LINK_BYTES_PER_SECOND
        elif node not in planned:
            seconds += sum(nbytes) / _MEMORY_BYTES_PER_SECOND
        if node.op_type in ("MatMul", "MatMulInteger", "Gemm", "Conv") and node.output.shape:
            right, made = node.input(1), node.output
            columns = size(node.output.shape[1 if node.op_type == "Conv" else -1])
            matrix = right.shape if node.op_type == "Conv" else (right.shape or ())[-2:]
            depth = math.prod(map(size, matrix or ())) // max(columns, 1)
            seconds += 2 * elements(made) * depth / _FLOPS_PER_SECOND
    return seconds
