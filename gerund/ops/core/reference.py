"""Runs rare operators with `onnx.reference`. Importing this module imports onnx."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from gerund.graph import Array, Node
from gerund.ops.core.registry import effective_type

# `onnx.reference` is wrong about some operators, so it runs only these. A test compares each with
# ONNX Runtime, or shows that ONNX Runtime lacks it and that ONNX's own node tests cover it.
REFERENCE_OPERATORS = frozenset({
    ("", "DequantizePacked"),
    ("", "MelWeightMatrix"),
    ("ai.onnx.preview.training", "Adagrad"),
    ("ai.onnx.preview.training", "Adam"),
    ("ai.onnx.preview.training", "Momentum"),
})  # fmt: skip


def has_reference(op_type: str, domain: str, opset: int) -> bool:
    return (domain, op_type) in REFERENCE_OPERATORS and defs.has(op_type, opset, domain)


def run_reference(node: Node, inputs: Sequence[Array | None]) -> list[Array | None]:
    """One result per output of the node, None for an omitted one."""
    op_type = effective_type(node)
    if not has_reference(op_type, node.domain, node.opset):
        raise NotImplementedError(f"there is no kernel for this operator at opset {node.opset}")
    names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    wanted = [f"y{i}" for i in range(len(node.outputs))]
    proto = helper.make_node(op_type, names, wanted, domain=node.domain)
    proto.attribute.extend(
        helper.make_attribute(name, _as_proto(value))
        for name, value in node.attrs.items()
        if name not in ("original_type", "cut_info") and not (isinstance(value, list) and not value)
    )
    # The evaluator heeds `opsets` for a graph, and gives a lone node the newest meaning.
    graph = helper.make_graph(
        [proto],
        op_type,
        [helper.make_empty_tensor_value_info(name) for name in names if name],
        [helper.make_empty_tensor_value_info(name) for name in wanted],
    )
    # Copies, because some reference kernels write to their inputs.
    feeds = {name: np.array(array) for name, array in zip(names, inputs, strict=True) if name}
    try:
        opsets = {node.domain: node.opset}
        results = ReferenceEvaluator(graph, opsets).run(None, feeds)
    except NotImplementedError:
        raise
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"onnx.reference refused it: {error}") from error
    return [np.asarray(y) if v else None for v, y in zip(node.outputs, results, strict=True)]


def _as_proto(value: Any) -> Any:
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
