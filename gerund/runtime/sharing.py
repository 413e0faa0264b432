"""Decides whether sequences of different lengths can share one run of a decoder.

In such a run every token is a batch row of its own, with no past as far as the graph can tell.
Only the attention kernels know each token's real cache and position. That gives the right answer
if nothing else in the graph depends on the past's length, and if the masks are plainly causal.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import cast

import numpy as np

from gerund.errors import GerundError
from gerund.graph import Array, Dim, Graph, Node, Symbol, Value
from gerund.graph.dtypes import BOOL
from gerund.graph.ir import dependency_order
from gerund.lower.forms import CachedAttention
from gerund.lower.planned import READS_ONLY_SHAPE
from gerund.ops import evaluate
from gerund.ops.grouped_attention import Input, Settings
from gerund.runtime.model import LoadedModel
from gerund.wire.devices import parse_devices

# Exporters hide a key by adding -inf, a type's lowest number, -1e9 or -1e4.
_HIDING_ADDEND = -9984.0
# The nodes that make a mask may read these inputs' elements. Of others they get only the shape.
_MASK_SOURCES = frozenset({"attention_mask", "position_ids"})


def obstacle_to_sharing(
    model: LoadedModel,
    pasts: Iterable[str],
    inputs_for: Callable[[int, int], Mapping[str, Array]],
    context: int,
) -> str | None:
    """Why the model's sequences must take turns, or None.

    `inputs_for` makes the inputs of one sequence, given the counts of its past and new tokens.
    """
    if parse_devices(model.options.device)[1] > 1:
        return "the model is spread over several devices"
    graph = model.runner.graph
    in_place = {past.name for past in model.runner.pasts.values()}
    if copied := [name for name in pasts if name not in in_place]:
        return f"no attention kernel of this device appends to {copied[0]!r} in place"
    try:
        model.check_batchable()
    except GerundError as error:
        return error.message
    if not all(model.can_batch(inputs_for(*counts)) for counts in ((0, 1), (2, 3))):
        return "the model has optional inputs, or gives one name to sizes that differ"
    if graph.outputs["logits"] in dependent_on_the_past(graph):
        return "the logits depend on the past's length or on attention_mask outside attention"
    masks: dict[tuple[Value, ...], Node] = {}
    for node in graph.nodes():
        if isinstance(form := node.form, CachedAttention):
            operands = tuple(node.input(term.index) for term in form.scores.operands)
            if form.axes is not None:
                masks.setdefault(operands, node)
            elif operands or node.optional_input(Input.QUERY_SEQLENS):
                return f"{node} has a bias or query_seqlens"
            elif not Settings.of(node).causal:
                return f"{node} is not causal"
    for operands, node in masks.items():
        if not _are_causal(operands, inputs_for, context):
            return f"the mask of {node} is not plainly causal over {context} positions"
    return None


def dependent_on_the_past(graph: Graph) -> set[Value]:
    """The values that a shared run gets wrong. Attention does without its masks and lengths."""
    tokens = next(value for value in graph.inputs if value.name == "input_ids")
    free = {dim.factor for dim in tokens.shape or () if isinstance(dim, Symbol)}

    def is_unaffected(dim: Dim) -> bool:
        return not isinstance(dim, Symbol) or all(free.issuperset(term) for term in dim.terms)

    wrong = {v for v in graph.inputs if v.name not in ("input_ids", "position_ids")}
    for node in graph.nodes():
        read, made = node.inputs, node.outputs
        if isinstance(node.form, CachedAttention):
            wrong.update(filter(None, made[1:]))
            rotation = read[Input.COS_CACHE : Input.POSITION_IDS + 1] * (node.form.axes is None)
            read = [*read[:3], *rotation]
        elif node.op_type in READS_ONLY_SHAPE and (shape := node.input(0).shape) is not None:
            sizes = shape[node.attrs.get("start", 0) : node.attrs.get("end")]
            read = [] if all(map(is_unaffected, sizes)) else read
        if not wrong.isdisjoint(read):
            wrong.update(filter(None, made))
    return wrong


def _are_causal(
    masks: tuple[Value, ...], inputs_for: Callable[[int, int], Mapping[str, Array]], context: int
) -> bool:
    """Whether the masks treat every earlier key as a lone token's own, and hide every later one.

    A window or a bias by distance shows at the end of the context.
    """
    try:
        alone = _evaluate_masks(masks, inputs_for(0, 1))
        for past, count in ((0, min(3, context)), (max(0, context - 2), min(2, context))):
            visible = np.tri(count, past + count, past, BOOL)
            hidden = np.zeros_like(visible)
            found = _evaluate_masks(masks, inputs_for(past, count))
            for own, mask in zip(alone, found, strict=True):
                if ((mask != own) & visible).any():
                    return False
                hidden = hidden | (mask != own if mask.dtype == BOOL else mask <= _HIDING_ADDEND)
            if not (hidden | visible).all():
                return False
    except (GerundError, LookupError, ValueError):
        return False
    return True


def _evaluate_masks(masks: tuple[Value, ...], inputs: Mapping[str, Array]) -> list[Array]:
    """Raises `LookupError` if a mask is made from more than shapes and `_MASK_SOURCES`."""
    arrays: dict[Value, Array | None] = {}

    def read(value: Value, only_shape: bool = False) -> Array:
        if value.producer or value.constant is not None:
            return cast(Array, arrays.get(value, value.constant))
        if not only_shape and value.name not in _MASK_SOURCES:
            raise LookupError(value.name)
        return inputs[value.name]

    for node in dependency_order([mask.producer for mask in masks if mask.producer]):
        only_shape = node.op_type in READS_ONLY_SHAPE
        results = evaluate(node, [read(v, only_shape) if v else None for v in node.inputs])
        arrays.update((v, result) for v, result in zip(node.outputs, results, strict=True) if v)
    return [read(mask) for mask in masks]
