"""Tells which nodes are alike, as those of a model's repeated layers do."""

from collections.abc import Hashable, Sequence

import numpy as np

from gerund.graph import Node, Value
from gerund.ops import needed_inputs

# A larger array is like only itself.
_LARGEST_COMPARED = 64


def likeness(node: Node, *, exact: bool = False) -> Hashable:
    """Equal for two nodes only if equal operands give them equal output shapes.

    If `exact`, only if they differ in nothing but names, so that one kernel serves both.
    """
    needed = needed_inputs(node)
    inputs, outputs = (
        tuple(value and _describe(value, value in needed, exact) for value in values)
        for values in (node.inputs, node.outputs)
    )
    if node.body is None:
        attrs = tuple((name, _frozen(attr)) for name, attr in sorted(node.attrs.items()))
        return node.domain, node.op_type, node.opset, attrs, inputs, outputs
    steps = node.body.nodes()
    made = (value for step in steps for value in step.outputs)
    numbers = {value: number for number, value in enumerate((*node.body.inputs, *made))}

    def wiring(values: Sequence[Value | None]) -> Hashable:
        return tuple(value and numbers.get(value) for value in values)

    body = tuple((likeness(step, exact=exact), wiring(step.inputs)) for step in steps)
    return (
        inputs,
        outputs,
        body,
        exact and repr(node.form),
        wiring(list(node.body.outputs.values())),
    )


def _describe(value: Value, is_needed: bool, exact: bool) -> Hashable:
    constant = value.constant
    contents = constant is not None and (
        _frozen(constant) if is_needed or exact else constant.shape
    )
    details = value.shape, value.layout, value.masked, value.cleaned
    return value.dtype, contents, exact and details


def _frozen(attr: object) -> Hashable:
    if isinstance(attr, np.ndarray):
        return (
            attr.dtype,
            attr.shape,
            attr.tobytes() if attr.size <= _LARGEST_COMPARED else id(attr),
        )
    return tuple(map(_frozen, attr)) if isinstance(attr, list | tuple) else repr(attr)
