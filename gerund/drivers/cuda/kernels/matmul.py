"""MatMul and Gemm: cuBLASLt with its own bias epilogue, or followed by a generated one."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from gerund.drivers.cuda.cublaslt import Matrices, Multiplication
from gerund.drivers.cuda.emitter import supports_expression
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    SINGLE_OR_HALF,
    Command,
    CudaKernel,
    CudaLaunch,
    Known,
    Ref,
    Scratch,
)
from gerund.drivers.cuda.kernels.elementwise import Map, View, operand_views
from gerund.drivers.cuda.library import Unfit
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Node
from gerund.graph.dtypes import FLOAT32
from gerund.lower.expression import OPERAND, RESULT, Check, Expression, Term
from gerund.lower.forms import Product
from gerund.ops.core.operator import dtype_of
from gerund.plan.layouts import coalesce, strides_of
from gerund.plan.tasks import ALIGNMENT, Sizes

# Batch axes that broadcast in different ways take a call for each index of all but one.
_MOST_CALLS = 1024


class MatMul(CudaKernel):
    name = "matmul"

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            isinstance(node.form, Product)
            # Unmerged, Q, K and V run side by side on their own streams.
            and len(node.outputs) == 1
            and dtype_of(node) == dtype_of(node, 1) in SINGLE_OR_HALF
            and supports_expression(node.form.epilogue)
            and all(value.layout is None for value in (*node.inputs, node.output) if value)
        )

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        assert isinstance(node.form, Product)
        self._form, self._library = node.form, resources.cublaslt
        epilogue, dtype = node.form.epilogue, dtype_of(node)
        self._bias = _bias(node, epilogue)
        self._finish: Map | None = None
        self._is_direct = self._bias is not None or len(epilogue.terms) == 1
        if not self._is_direct:
            self._finish = Map(resources, epilogue, [FLOAT32])
        elif resources.guard:
            look = Expression((Term(RESULT, dtype),), epilogue.stored)
            self._finish = Map(resources, look, [dtype], stores=False)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        form, dtype, shape = self._form, dtype_of(self.node), outputs[0]
        a = inputs[0] if len(inputs[0]) > 1 else (1, *inputs[0])
        b = inputs[1] if len(inputs[1]) > 1 else (*inputs[1], 1)
        if math.prod(b[:-2]) == 1 and not form.transpose_a:
            a, b = (math.prod(a[:-1]), a[-1]), b[-2:]
        rows, columns = a[-1 if form.transpose_a else -2], b[-2 if form.transpose_b else -1]
        batch = np.broadcast_shapes(a[:-2], b[:-2])
        if 0 in a or math.prod(shape) != math.prod(batch) * rows * columns:
            raise Unfit("the product is empty, or its epilogue makes it larger")
        scratch, raw = Scratch(), OUTPUT
        raw_type = dtype if self._is_direct else FLOAT32
        if raw_type != form.epilogue.dtype:
            raw = scratch.take(math.prod(shape) * raw_type.itemsize)

        refs, dtypes = (raw, Ref("input"), Ref("input", 1)), (raw_type, dtype, dtype)
        strides = [
            [step * math.prod(s[-2:]) for step in strides_of(s[:-2], None, len(batch))]
            for s in ((*batch, rows, columns), a, b)
        ]
        (count, *steps), *outer = coalesce(batch, strides)
        if math.prod(axis[0] for axis in outer) > _MOST_CALLS:
            raise Unfit("the batch takes too many calls")
        jumps = [[s * t.itemsize for s, t in zip(axis[1:], dtypes, strict=True)] for axis in outer]
        matrices = (
            Matrices(dtype, a[-2], a[-1], steps[1], form.transpose_a),
            Matrices(dtype, b[-2], b[-1], steps[2], form.transpose_b),
            Matrices(raw_type, rows, columns, steps[0]),
        )
        alignment = math.gcd(ALIGNMENT, *(jump for axis in jumps for jump in axis))
        bias = [] if self._bias is None else [Ref("input", self._bias)]
        with self.resources.entered():
            multiplication = Multiplication(
                self._library, matrices, count, alignment, bias=bool(bias), tf32=self.resources.tf32
            )
        workspace, launched = scratch.take(multiplication.workspace_bytes), []
        for index in product(*(range(axis[0]) for axis in outer)):
            result, left, right = (
                ref._replace(offset=sum(i * j[t] for i, j in zip(index, jumps, strict=True)))
                for t, ref in enumerate(refs)
            )
            launched.append(
                Command(multiplication.enqueue, (workspace, left, right, result, *bias))
            )
        if self._finish:
            dense = strides_of(shape, None)
            views = [View(OUTPUT, dense), View(raw, dense)]
            if not self._is_direct:
                views += operand_views(self.node, form.epilogue, inputs, shape)
            launched.append(self._finish.command(shape, views))
        return CudaLaunch(launched, scratch.size)


def _bias(node: Node, epilogue: Expression) -> int | None:
    """The input that the epilogue adds, if it adds one number to each column and does no more."""
    if sorted(term.op for term in epilogue.terms) != sorted((RESULT, OPERAND, "Add")):
        return None
    (operand,), weights = epilogue.operands, node.input(1).shape
    assert isinstance(node.form, Product)
    # Only for a plain layer, since few of cuBLASLt's algorithms join a bias with a batch.
    if weights is None or len(weights) != 2 or 1 in weights or node.form.transpose_a:
        return None
    if any(term.check is not Check.NONE for term in epilogue.terms):
        return None
    columns = weights[-2 if node.form.transpose_b else -1]
    fits = isinstance(columns, int) and node.input(operand.index).shape == (columns,)
    return operand.index if fits else None
