"""Checks a graph that comes from outside, and infers its types afresh."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from gerund.errors import Code, GerundError
from gerund.format.signatures import attribute_kind, find_signature
from gerund.graph import Array, Graph, Node, Symbol, Value, format_shape
from gerund.graph.containers import is_container
from gerund.graph.dtypes import dtype_name
from gerund.graph.ir import NEWEST_OPSET
from gerund.ops import find_operator, infer_node
from gerund.ops.core.control import is_control_flow

DEEPEST_NESTING = 32
_LARGEST_RANK = 64


@contextmanager
def blaming(what: object) -> Iterator[None]:
    """Rules assume well-formed nodes, so whatever they raise on others is the model's fault."""
    try:
        yield
    except (GerundError, OSError):
        raise
    except Exception as error:
        detail = error if isinstance(error, ValueError) else repr(error)
        raise GerundError(Code.INVALID_MODEL, f"{what} is malformed: {detail}") from error


def refuse_if(what: object, problem: str | None) -> None:
    if problem:
        raise GerundError(Code.INVALID_MODEL, f"{what} {problem}")


def unsupported(operators: Iterable[tuple[str, str]]) -> GerundError:
    """The error for these (domain, type) pairs."""
    names = sorted({f"{domain}.{op_type}" if domain else op_type for domain, op_type in operators})
    message = f"unsupported operator{'s' * (len(names) > 1)}: "
    message += ", ".join(name if name.isprintable() else repr(name) for name in names)
    return GerundError(Code.UNSUPPORTED, message)


def validate_graph(graph: Graph) -> None:
    """Raise a `GerundError` unless later layers can rely on the graph; sets its types."""
    check_inputs(graph)
    nodes = graph.walk()
    if unknown := [n for n in nodes if not find_signature(n.op_type, n.domain, n.opset)]:
        raise unsupported((node.domain, node.op_type) for node in unknown)
    _check_structure(graph, 0)
    contents: dict[Value, Array] = {}
    for node in graph.nodes():
        with blaming(node):
            infer_node(node, contents)
    for node in graph.walk():
        refuse_if(node, type_misfit(node))
    check_tensors_in_and_out(graph)


def check_tensors_in_and_out(graph: Graph) -> None:
    """Requests and answers have no form for a sequence or an optional."""
    named = [(value.name, value) for value in graph.inputs] + list(graph.outputs.items())
    if found := [f"{name!r} ({dtype_name(v.dtype)})" for name, v in named if is_container(v)]:
        message = f"a model's inputs and outputs must be tensors, unlike {', '.join(found)}"
        raise GerundError(Code.UNSUPPORTED, message)


def check_inputs(graph: Graph) -> None:
    if len({value.name for value in graph.inputs}) != len(graph.inputs):
        raise GerundError(Code.INVALID_MODEL, "two inputs have the same name")
    for value in graph.inputs:
        what, default = f"input {value.name!r}", graph.defaults.get(value.name)
        if value.dtype is None:
            refuse_if(what, "has no element type")
        if (value.rank or 0) > _LARGEST_RANK:
            refuse_if(what, f"has more than {_LARGEST_RANK} dimensions")
        if default is not None and (
            default.dtype != value.dtype or not _fits(value, default.shape)
        ):
            given = f"{default.dtype}{format_shape(default.shape)}"
            refuse_if(what, f"is {value.dtype}{format_shape(value.shape)}, its default {given}")


def check_shape_set(graph: Graph, shapes: Mapping[str, Sequence[int]], code: Code) -> None:
    """Check one set of input shapes that is to be planned at load."""
    inputs = {value.name: value for value in graph.inputs}
    for name, sizes in shapes.items():
        if name not in inputs:
            known = ", ".join(map(repr, inputs))
            raise GerundError(code, f"a shape is given for {name!r}, but the inputs are {known}")
        if not all(0 <= size < 2**63 for size in sizes) or not _fits(inputs[name], sizes):
            wanted = format_shape(inputs[name].shape)
            raise GerundError(code, f"input {name!r} is {wanted}; got {format_shape(sizes)}")


def _fits(value: Value, sizes: Sequence[int]) -> bool:
    if value.shape is None:
        return True
    return len(sizes) == len(value.shape) and all(
        isinstance(dim, Symbol) or size == dim for dim, size in zip(value.shape, sizes, strict=True)
    )


def _check_structure(graph: Graph, depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise GerundError(Code.INVALID_MODEL, f"subgraphs nest more than {DEEPEST_NESTING} deep")
    if not graph.outputs and not any(node.op_type == "Assign" for node in graph.nodes()):
        refuse_if(f"graph {graph.name!r}", "has no outputs")
    inputs = set(graph.inputs)
    for value in graph.values():
        sources = (value in inputs) + (value.constant is not None) + (value.producer is not None)
        if sources != 1 or (value.producer and value.producer not in graph):
            refuse_if(f"value {value.name!r}", "needs exactly one source in its graph")
    for node in graph.nodes():
        refuse_if(node, structure_misfit(node))
        if depth and node.op_type == "Variable":
            refuse_if(node, "is inside a subgraph")
        for subgraph in node.subgraphs:
            _check_structure(subgraph, depth + 1)


def _own_inputs(node: Node) -> list[Value | None]:
    captures = node.attrs.get("captures", 0) if is_control_flow(node) else 0
    return node.inputs[: len(node.inputs) - captures]


def structure_misfit(node: Node) -> str | None:
    """What is wrong with the node's inputs, outputs and attributes, leaving types aside."""
    kinds = {name: attribute_kind(setting) for name, setting in node.attrs.items()}
    signature = find_signature(node.op_type, node.domain, node.opset)
    if signature is None:
        raise GerundError(Code.UNSUPPORTED, f"{node} is of an unsupported operator type")
    if not node.domain and not 0 < node.opset <= NEWEST_OPSET:
        return f"has opset {node.opset}; the newest supported is {NEWEST_OPSET}"
    if is_control_flow(node):
        captures = node.attrs.get("captures", 0)
        if not isinstance(captures, int) or not 0 <= captures <= len(node.inputs):
            return "miscounts its captured inputs"
    elif node.subgraphs:
        return "cannot have a subgraph"
    if problem := signature.misfit(_own_inputs(node), len(node.outputs), kinds):
        return problem
    if node.op_type == "Assign":
        target = node.input(0).producer
        if target is None or target.op_type not in ("Variable", "Assign"):
            return "assigns to something that is not a variable"
    return _subgraph_misfit(node) if is_control_flow(node) else None


def _subgraph_misfit(node: Node) -> str | None:
    own = len(_own_inputs(node))
    if None in node.inputs[own:] or len(node.subgraphs) != 1 + (node.op_type == "If"):
        return "has the wrong captured inputs or subgraphs"
    scanned = node.attrs.get("num_scan_inputs", 0)
    if not (0 < scanned <= own if node.op_type == "Scan" else "num_scan_inputs" not in node.attrs):
        return "miscounts its scanned inputs"
    carried = {"If": 0, "Loop": own - 2, "Scan": own - scanned}[node.op_type]
    for graph in node.subgraphs:
        wanted = len(node.inputs) - (node.op_type == "If")
        if len(graph.inputs) != wanted:
            return f"passes {wanted} inputs to a subgraph that has {len(graph.inputs)}"
        results = len(graph.outputs) - (node.op_type == "Loop")
        if results < max(len(node.outputs), carried):
            return f"has a subgraph with too few outputs ({len(graph.outputs)})"
    return None


def type_misfit(node: Node) -> str | None:
    """What is wrong with the element types around a node that has been inferred."""
    signature = find_signature(node.op_type, node.domain, node.opset)
    if signature and (problem := signature.type_misfit(_own_inputs(node))):
        return problem
    if any(value and value.dtype is None for value in node.outputs):
        return "has an output without an element type"
    if node.touches_objects and (operator := find_operator(node)) and operator.effect:
        return "cannot take strings"
    if not is_control_flow(node):
        return None
    results = [list(graph.outputs.values()) for graph in node.subgraphs]
    if node.op_type == "If":
        pairs = list(zip(*results, strict=False))
    else:
        # A Loop's condition is carried like its state, which follows it.
        end = len(_own_inputs(node)) - node.attrs.get("num_scan_inputs", 0)
        carried = node.subgraphs[0].inputs[node.op_type == "Loop" : end]
        pairs = list(zip(carried, results[0], strict=False))
        sliced = _own_inputs(node)[end:]
        if any(map(is_container, (*sliced, *results[0][len(carried) :]))):
            return "can slice and stack only tensors"
    for first, second in pairs:
        if first.dtype != second.dtype:
            return f"needs one type for {first.name!r} and {second.name!r}"
    return None
