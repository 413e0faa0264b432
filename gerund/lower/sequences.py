"""Marks the products whose rows may belong to different sequences."""

from dataclasses import replace

from gerund.graph import Dim, Graph, Shape, Symbol
from gerund.graph.dims import mentions
from gerund.lower.caches import pasts_of
from gerund.lower.forms import Product


def keep_sequences_apart(graph: Graph) -> None:
    """Sequences lie along the first axis of the graph's inputs."""
    # In a decoder, one changed bit can pick another token, however its prompt was cut.
    is_decoder = bool(pasts_of(graph))
    batches = {value.shape[0] for value in graph.inputs if value.shape} - {1}
    for node in graph.nodes():
        if not isinstance(node.form, Product):
            continue
        if is_decoder or not _has_one_each(node.output.shape, batches):
            node.form = replace(node.form, independent_rows=True)


def _has_one_each(shape: Shape | None, batches: set[Dim]) -> bool:
    """Whether each matrix in the last two axes is of one sequence."""
    if shape is None or len(shape) < (3 if batches else 2):
        return False
    rows = shape[-2]
    return not any(rows == b or (isinstance(b, Symbol) and mentions(rows, b)) for b in batches)
