"""Runs rare operators with `onnx.reference`. Importing this module imports onnx."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from gerund.graph import Array, Node
from gerund.ops.core.registry import effective_type


class Normalizer(OpRun):
    """Replaces the reference kernel, whose MAX norm takes magnitudes where the spec does not."""

    op_domain = "ai.onnx.ml"

    def _run(self, x: Array, norm: str = "MAX") -> tuple[Array]:
        rows = x.astype(np.float32)
        if norm == "MAX":
            size = rows.max(-1, keepdims=True)
        else:
            size = np.linalg.norm(rows, ("L1", "L2").index(norm) + 1, -1, keepdims=True)
        return (np.where(size == 0, rows, rows / size),)


def has_reference(op_type: str, domain: str, opset: int) -> bool:
    """Whether `onnx.reference` has a kernel of its own for the operator."""
    from onnx.reference import ops
    from onnx.reference.ops import aionnx_preview_training, aionnxml

    loaders: dict[str, Any] = {
        "": ops.load_op,
        "ai.onnx.ml": aionnxml.load_op,
        "ai.onnx.preview.training": aionnx_preview_training.load_op,
    }
    # ImageDecoder needs Pillow, which Gerund does not depend on.
    if domain not in loaders or op_type == "ImageDecoder":
        return False
    try:
        loaders[domain](domain, op_type, opset)
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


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
        results = ReferenceEvaluator(graph, opsets, new_ops=[Normalizer]).run(None, feeds)
    except NotImplementedError:
        raise
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"onnx.reference refused it: {error}") from error
    return [np.asarray(y) if v else None for v, y in zip(node.outputs, results, strict=True)]


def _as_proto(value: Any) -> Any:
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
