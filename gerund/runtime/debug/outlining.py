"""Describes the graph that dumps speak of: its operators, and where each tensor can be had."""

from collections.abc import Iterable, Iterator
from itertools import islice

from gerund.graph import Node, Value
from gerund.graph.dtypes import dtype_name
from gerund.graph.expansions import written_type
from gerund.runtime.debug.attention_weights import is_weights_node
from gerund.runtime.debug.matching import match
from gerund.runtime.debug.scope import Scope
from gerund.runtime.debug.watchlist import Watchlist
from gerund.runtime.decoding import has_pasts
from gerund.runtime.description import describe_nodes
from gerund.runtime.model import LoadedModel
from gerund.wire.outline import Outline, OutlineOperator, OutlineTensor
from gerund.wire.records import INPUT
from gerund.wire.selection import Selection


def outline_of(watchlist: Watchlist) -> Outline:
    model, root = watchlist.model, watchlist.own_scope
    placed = list(_placed(root))
    numbers = {node: number for number, (_, node, _) in enumerate(placed)}
    described = {task["name"]: task for task in describe_nodes(root.runner, model.device)}
    captured = _captured(root)
    values: dict[Value, int] = {}

    def places(listed: list[Value | None]) -> list[int]:
        meant = (captured.get(value, value) for value in listed if value)
        return [values.setdefault(value, len(values)) for value in meant]

    operators = []
    for scope, node, holder in placed:
        inputs, outputs = scope.operands(node), node.outputs
        if node.op_type == INPUT:
            inputs, outputs = [], inputs
        results = [value for graph in node.subgraphs for value in graph.outputs.values()]
        # The weights of an attention are a view into the operator that follows them.
        owner = node.name.removesuffix("/Softmax") if is_weights_node(node) else node.name
        task = scope.tasks[owner].name if owner in scope.tasks and node.op_type != INPUT else None
        how: dict[str, str] = described.get(task, {})
        operators.append(
            OutlineOperator(
                *(node.name, written_type(node), *node.provenance),
                *(places([*inputs, *results]), places(outputs)),
                numbers[holder] if holder else None,
                *(task, how.get("runs"), how.get("kernel")),
            )
        )
    tensors = list(_tensors(root, values))
    return Outline(model.compiled.checksum, _use_of_text(model), operators, tensors)


def _placed(scope: Scope, holder: Node | None = None) -> Iterator[tuple[Scope, Node, Node | None]]:
    """Each node with its scope and holder, after the nodes inside it."""
    children = {child.source: child for child in scope.children}
    for node in scope.nodes:
        for graph in node.subgraphs:
            if graph in children:
                yield from _placed(children[graph], node)
        yield scope, node, holder


def _captured(root: Scope) -> dict[Value, Value]:
    """The inputs of subgraphs that stand for values outside them."""
    outer: dict[Value, Value] = {}
    for scope in root.family():
        for node in scope.nodes:
            for graph in node.subgraphs:
                pairs = zip(reversed(graph.inputs), reversed(scope.operands(node)), strict=False)
                for inner, value in islice(pairs, node.attrs.get("captures", 0)):
                    if value:
                        outer[inner] = outer.get(value, value)
    return outer


def _tensors(root: Scope, values: Iterable[Value]) -> Iterator[OutlineTensor]:
    stored = {site.value for found in match(root, Selection()).values() for site in found.sites}
    stored.update(root.source.inputs)
    shown = {
        site.value
        for scope in root.family()
        for node in scope.nodes
        for site in scope.sites(node, "output")
    }
    for value in values:
        holds = (value in stored, value in shown, value.constant is not None, True)
        sizes = [size if isinstance(size, int) else str(size) for size in value.shape or ()]
        yield OutlineTensor(
            *(value.name, dtype_name(value.dtype), None if value.shape is None else sizes),
            ("stored", "hidden", "weight", "absent")[holds.index(True)],
            root.source.is_output(value),
        )


def _use_of_text(model: LoadedModel) -> str | None:
    if not (text := model.compiled.text):
        return None
    if not has_pasts(model):
        return "embed"
    return "chat" if text.chat_template else "continue"
