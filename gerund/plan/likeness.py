"""Tells which nodes are alike, as those of a model's repeated layers do."""

from collections.abc import Hashable, Sequence

import numpy as np

from gerund.graph import Node, Value

# A larger array is like only itself.
_LARGEST_COMPARED = 64


def likeness(node: Node) -> Hashable:
    """Equal for two nodes only if they differ in nothing but names, so one kernel serves both."""
    inputs, outputs = (
        tuple(value and _describe(value) for value in values)
        for values in (node.inputs, node.outputs)
    )
    if node.body is None:
        attrs = tuple((name, _frozen(attr)) for name, attr in sorted(node.attrs.items()))
        return node.domain, node.op_type, node.opset, attrs, inputs, outputs
    members = node.body.nodes()
    made = (value for member in members for value in member.outputs)
    numbers = {value: number for number, value in enumerate((*node.body.inputs, *made))}

    def wiring(values: Sequence[Value | None]) -> Hashable:
        return tuple(value and numbers.get(value) for value in values)

    body = tuple((likeness(member), wiring(member.inputs)) for member in members)
    return inputs, outputs, body, repr(node.form), wiring(list(node.body.outputs.values()))


def _describe(value: Value) -> Hashable:
    contents = value.constant is not None and _frozen(value.constant)
    return value.dtype, contents, value.shape, value.layout, value.masked, value.cleaned


def _frozen(attr: object) -> Hashable:
    if isinstance(attr, np.ndarray):
        return (
            attr.dtype,
            attr.shape,
            attr.tobytes() if attr.size <= _LARGEST_COMPARED else id(attr),
        )
    return tuple(map(_frozen, attr)) if isinstance(attr, list | tuple) else repr(attr)
