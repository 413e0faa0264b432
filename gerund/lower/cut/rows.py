"""Proves that requests stacked along axis 0 get the answers that they would get alone."""

from collections.abc import Iterable, Mapping
from typing import NoReturn

from gerund.errors import Code, GerundError
from gerund.graph import Array, Dim, Graph, Node, Shape, Symbol, Value
from gerund.graph.dims import mentions
from gerund.lower.cut.ways import is_multiple, rule_cuts, size_of
from gerund.lower.planned import READS_ONLY_SHAPE
from gerund.ops import infer_types
from gerund.ops.core.operator import Cut
from gerund.ops.core.rules import replaced

_BATCH = Symbol.named("the batch")


def check_rows_independent(graph: Graph) -> None:
    """Raise an error that names the first input, operator or output that prevents batching."""
    graph = graph.copy()
    _name_the_batch(graph)
    contents = infer_types(graph)
    # The axis along which each value holds the requests, one after another.
    rows = dict.fromkeys(graph.inputs, 0)
    # Shape arithmetic that has the batch size in it.
    counts: set[Value] = set()
    for node in graph.nodes():
        if not any(value in rows or value in counts for value in node.inputs):
            if node.op_type == "Assign":
                _refuse(f"{node} would run once for several requests")
        elif node.op_type in READS_ONLY_SHAPE or node.outputs[0] in contents:
            content = contents.get(node.output)
            if content is None or _depends(content.flat):
                counts.add(node.output)
        elif (axis := _copied_axis(node, rows, counts, contents)) is not None:
            rows[node.output] = axis
        else:
            cuts = (c for c in rule_cuts(node, contents) if _fits(node, c, rows, counts, contents))
            cut = next(cuts, None)
            if cut is None:
                _refuse(f"{node} is not known to keep the rows of a batch apart")
            rows.update(cut.results(node))
    for name, value in graph.outputs.items():
        if rows.get(value) != 0 or size_of(value, 0) != _BATCH:
            _refuse(f"the output {name!r} does not have one row for each input row")


def _name_the_batch(graph: Graph) -> None:
    leading = {value.shape[0] for value in graph.inputs if value.shape}
    for value in graph.inputs:
        if not value.shape or not isinstance(value.shape[0], Symbol):
            _refuse(f"the input {value} has no free first axis")
        if any(isinstance(dim, Symbol) and dim in leading for dim in value.shape[1:]):
            _refuse(f"the input {value} has the batch size on another axis too")
        value.shape = (_BATCH, *value.shape[1:])


def _fits(
    node: Node,
    cut: Cut,
    rows: Mapping[Value, int],
    counts: set[Value],
    contents: Mapping[Value, Array],
) -> bool:
    if cut.halo or cut.output is None:
        return False
    for index, value in enumerate(node.inputs):
        if value and cut.axis(index) != rows.get(value):
            return False
        if value in counts and (index != cut.shape_input or value not in contents):
            return False
    stated = None if cut.shape_input is None else node.input(cut.shape_input)
    if stated and stated.constant is None:
        if stated not in contents:
            return False
        # Expand's shape may be shorter than its result's, so axes count from the end.
        own = cut.output - len(node.output.shape or ())
        sizes = contents[stated].ravel().tolist()
        if _depends(size for axis, size in enumerate(sizes, -len(sizes)) if axis != own):
            return False
    return all(_holds_rows(value.shape or (), axis) for value, axis in cut.results(node))


def _holds_rows(shape: Shape, axis: int) -> bool:
    others = replaced(shape, axis, shape[axis] // _BATCH)
    return is_multiple(shape[axis], _BATCH) and not _depends(others)


def _copied_axis(
    node: Node, rows: Mapping[Value, int], counts: set[Value], contents: Mapping[Value, Array]
) -> int | None:
    """The axis along which a Tile makes copies of one tensor for every request."""
    if node.op_type != "Tile" or node.input(0) in rows or node.input(0) in counts:
        return None
    repeats = tuple(contents[node.input(1)].flat) if node.input(1) in contents else ()
    return next((axis for axis in range(len(repeats)) if _holds_rows(repeats, axis)), None)


def _depends(dims: Iterable[Dim]) -> bool:
    return any(mentions(dim, _BATCH) for dim in dims)


def _refuse(reason: str) -> NoReturn:
    raise GerundError(Code.UNSUPPORTED, f"this model cannot be batched: {reason}")
