"""Applies shape rules: to symbols when compiling and loading, and to sizes when planning."""

import math
from collections.abc import Mapping, MutableMapping, Sequence

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, Graph, Node, NotStatic, Shape, Symbol, Value, is_static
from gerund.graph.containers import EMPTY, is_container, is_known_empty
from gerund.graph.dtypes import BOOL, INT64
from gerund.ops.core.control import is_control_flow
from gerund.ops.core.evaluation import OPERAND_ERRORS, evaluate
from gerund.ops.core.operator import Operand, Operator
from gerund.ops.core.registry import find_operator
from gerund.ops.core.rules import unknown_shape

# Shape arithmetic is followed through tensors of at most this many elements.
_LARGEST_FOLLOWED = 64


def needed_inputs(node: Node) -> list[Value]:
    """The inputs whose values decide the shapes of the node's outputs."""
    if node.body:
        inner = {value for step in node.body.nodes() for value in needed_inputs(step)}
        return [
            v for v, twin in zip(node.inputs, node.body.inputs, strict=True) if v and twin in inner
        ]
    operator = find_operator(node)
    wanted = (node.optional_input(index) for index in (operator.needs if operator else ()))
    return [value for value in wanted if value]


def output_shapes(node: Node, operands: Sequence[Operand | None]) -> Sequence[Shape]:
    """The shape of each output. Operands that do not fit are an error that names the node."""
    if node.body:
        return _body_shapes(node.body, operands)
    operator = find_operator(node)
    if operator is None:
        raise NotStatic
    try:
        shapes = operator.shape(node, *operands)
    except OPERAND_ERRORS as error:
        raise GerundError(Code.INVALID_ARGUMENT, f"{node}: {error}") from error
    except NotImplementedError as error:
        raise GerundError(Code.UNSUPPORTED, f"{node}: {error}") from error
    return shapes if isinstance(shapes, list) else [shapes] * len(node.outputs)


def _body_shapes(body: Graph, operands: Sequence[Operand | None]) -> list[Shape]:
    known = dict(zip(body.inputs, operands, strict=True))
    for node in body.nodes():
        shapes = output_shapes(
            node, [(known.get(v) or operand_of(v, {})) if v else None for v in node.inputs]
        )
        known.update(
            (v, Operand(shape)) for v, shape in zip(node.outputs, shapes, strict=False) if v
        )
    return [operand.shape for value in body.outputs.values() if (operand := known[value])]


def infer_types(graph: Graph) -> dict[Value, Array]:
    """Set each value's dtype and, as far as it can be told, its shape; enters subgraphs.

    Returns what shape arithmetic is known to compute: ordinary arrays, or object arrays of `Dim`.
    """
    contents: dict[Value, Array] = {}
    for node in graph.nodes():
        infer_node(node, contents)
    return contents


def infer_node(node: Node, contents: MutableMapping[Value, Array] | None = None) -> None:
    """Type the node's outputs from its inputs. Outputs of reference operators are left alone."""
    contents = {} if contents is None else contents
    if is_control_flow(node):
        _infer_control_flow(node)
        return
    operator = find_operator(node)
    if operator is None:
        return
    if not operator.takes_containers and node.op_type != "Identity":
        for value in filter(is_container, node.inputs):
            raise GerundError(Code.INVALID_MODEL, f"{node} takes tensors, not {value}")
    dtypes = operator.dtype(node)
    shapes: Sequence[Shape | None] = [None] * len(node.outputs)
    operands = [operand_of(value, contents) if value else None for value in node.inputs]
    if operator.takes_containers or all(v is None or v.shape is not None for v in node.inputs):
        try:
            shapes = output_shapes(node, operands)
        except NotStatic:
            pass
        except GerundError as error:
            # It may sit in a branch that is never taken; planning reports it if it is reached.
            if error.code == Code.UNSUPPORTED:
                raise
    for index, value in enumerate(node.outputs):
        if value:
            value.dtype = dtypes[index] if isinstance(dtypes, list) else dtypes
            value.shape = shapes[index]
    if len(node.outputs) == 1 and (content := _follow(node, operator, operands)) is not None:
        contents[node.output] = content


def operand_of(value: Value, contents: Mapping[Value, Array]) -> Operand:
    # A rule would take an array of strings for one of sizes.
    content = None if value.holds_objects else contents.get(value, value.constant)
    return Operand(value.shape or (), content)


def _follow(node: Node, operator: Operator, operands: Sequence[Operand | None]) -> Array | None:
    shape = None if node.output.holds_objects else node.output.shape
    if shape is None or not is_static(shape) or math.prod(map(int, shape)) > _LARGEST_FOLLOWED:
        return None
    given = [operand.value for operand in operands if operand]
    try:
        if given and operator.pure and all(map(_is_small_and_plain, given)):
            return evaluate(node, [operand and operand.value for operand in operands])[0]
        if operator.symbolic is None or node.output.dtype is None:
            return None
        content = np.asarray(operator.symbolic(node, *operands), object)
    except (NotStatic, GerundError, *OPERAND_ERRORS):
        return None
    if any(isinstance(element, Symbol) for element in content.flat):
        return content
    return content.astype(node.output.dtype)


def _is_small_and_plain(array: Array | None) -> bool:
    return array is not None and array.dtype != object and array.size <= _LARGEST_FOLLOWED


def _infer_control_flow(node: Node) -> None:
    captures = node.attrs.get("captures", 0)
    for graph in node.subgraphs:
        first_capture = len(graph.inputs) - captures
        for position, inner in enumerate(graph.inputs):
            if position >= first_capture:
                outer = node.input(len(node.inputs) - len(graph.inputs) + position)
                inner.dtype, inner.shape = outer.dtype, outer.shape
            elif node.op_type == "Loop" and position < 2:
                inner.dtype, inner.shape = (INT64, BOOL)[position], (1,) * (inner.rank or 0)
            else:
                # Carried values may change size, and scanned ones lose an axis.
                outer = node.input(position)
                scanned = position >= first_capture - node.attrs.get("num_scan_inputs", 0)
                rank = None if outer.rank is None else outer.rank - scanned
                inner.dtype, inner.shape = outer.dtype, _unknown_shape(rank)
                if is_known_empty(outer) and node.op_type == "Loop":
                    inner.shape = EMPTY
        infer_types(graph)
        if node.op_type == "Loop":
            _forget_changing_ranks(graph, first_capture)
    results = [list(graph.outputs.values())[node.op_type == "Loop" :] for graph in node.subgraphs]
    carried = len(node.inputs) - captures - node.attrs.get("num_scan_inputs", 2)
    for position, (value, *sources) in enumerate(zip(node.outputs, *results, strict=False)):
        if value:
            if node.op_type != "If" and position < carried:
                sources.append(node.input(position + 2 * (node.op_type == "Loop")))
            ranks = {source.rank for source in sources if not is_known_empty(source)}
            rank = ranks.pop() if len(ranks) == 1 else None
            if rank is not None and node.op_type != "If" and position >= carried:
                rank += 1
            value.dtype, value.shape = sources[0].dtype, _unknown_shape(rank)


def _forget_changing_ranks(body: Graph, first_capture: int) -> None:
    pairs = list(zip(body.inputs[2:first_capture], list(body.outputs.values())[1:], strict=False))
    while changing := [(old, new) for old, new in pairs if not _can_hold(old, new)]:
        for old, new in changing:
            # A sequence that starts empty has the rank of what the body puts in it.
            old.shape = _unknown_shape(new.rank) if is_known_empty(old) else None
        infer_types(body)


def _can_hold(old: Value, new: Value) -> bool:
    """Whether what is known of a carried value is still true of its next one."""
    return is_known_empty(new) or (old.rank in (None, new.rank) and not is_known_empty(old))


def _unknown_shape(rank: int | None) -> Shape | None:
    return None if rank is None else unknown_shape(rank)
