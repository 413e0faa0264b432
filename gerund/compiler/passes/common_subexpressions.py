"""Merges nodes that apply the same operator to the same inputs."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from gerund.compiler.passes.matching import is_pure
from gerund.graph import Node, Value
from gerund.graph.pass_driver import Pass, Rule
from gerund.graph.rewriter import Rewriter
from gerund.ops import effective_type

# Larger constants are not compared by content, only by identity.
_LARGEST_COMPARED_BYTES = 1024


def _start(rewriter: Rewriter) -> Rule:
    seen: dict[Hashable, Node] = {}

    def merge(node: Node) -> bool:
        if not is_pure(node):
            return False
        # Reads of a variable on either side of an Assign differ in their control inputs.
        key = (
            node.domain,
            effective_type(node),
            node.opset,
            tuple(map(_input_key, node.inputs)),
            tuple(value is None for value in node.outputs),
            frozenset((name, _key(setting)) for name, setting in node.attrs.items()),
            frozenset(node.control_inputs),
        )
        twin = seen.get(key)
        if twin is None or twin is node or twin not in rewriter.graph:
            seen[key] = node
            return False
        for later in list(node.control_outputs):
            later.run_after(twin)
        rewriter.bypass(node, *twin.outputs)
        return True

    return merge


def _input_key(value: Value | None) -> Hashable:
    if value and value.constant is not None and value.constant.nbytes <= _LARGEST_COMPARED_BYTES:
        return _key(value.constant)
    return value


def _key(setting: Any) -> Hashable:
    """A hashable form of an attribute that tells 0.0 from -0.0, which `==` does not."""
    if isinstance(setting, np.ndarray):
        content = tuple(setting.flat) if setting.dtype.hasobject else setting.tobytes()
        return setting.dtype, setting.shape, content
    return tuple(map(_key, setting)) if isinstance(setting, list) else repr(setting)


COMMON_SUBEXPRESSIONS = Pass("common_subexpressions", _start)
