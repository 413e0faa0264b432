"""Attention with a running softmax, so that the scores never reach memory."""

from collections.abc import Sequence

from gerund.drivers.cuda.emitter import (
    C_TYPES,
    check,
    element,
    emit_expression,
    narrow,
    supports_expression,
)
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    SINGLE_OR_HALF,
    CudaKernel,
    CudaLaunch,
    Function,
    Known,
    Ref,
    check_sizes,
)
from gerund.drivers.cuda.kernels.attention_bodies import SCALAR, TENSOR_CORES, THREADS
from gerund.drivers.cuda.kernels.elementwise import operand_views
from gerund.drivers.cuda.library import Unfit
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Node, Value
from gerund.graph.dtypes import HALF_TYPES
from gerund.lower.expression import Check, Expression, check_for
from gerund.lower.forms import Attention, Heads
from gerund.ops.core.operator import dtype_of
from gerund.plan.layouts import strides_of
from gerund.plan.tasks import Sizes

# What fits the 48 KiB of shared memory that every GPU has.
_MOST_FEATURES = 128
# The first that multiplies 16×16 tiles of both half types.
_TENSOR_CORE_ARCHITECTURE = 80


def _feature_limit(value: Value, heads: Heads) -> int:
    """In whole warps. A size that requests choose gets the most."""
    size = value.shape[heads.axes[-1]] if value.shape else None
    return max(32, size + -size % 32) if isinstance(size, int) else _MOST_FEATURES


class Attend(CudaKernel):
    name = "attention"

    @staticmethod
    def supports(node: Node) -> bool:
        form = node.form
        return (
            isinstance(form, Attention)
            and {form.scores.dtype, *(dtype_of(node, i) for i in range(3))} <= SINGLE_OR_HALF
            and supports_expression(form.scores)
            and _feature_limit(node.input(0), form.query) <= _MOST_FEATURES
            and _feature_limit(node.input(2), form.value) <= _MOST_FEATURES
        )

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        assert isinstance(node.form, Attention) and node.output.dtype is not None
        self._form = form = node.form
        self._depth = _feature_limit(node.input(0), form.query)
        self._features = _feature_limit(node.input(2), form.value)
        read = {
            term.index: element(t, term.dtype, f"at({t}, query, key)")
            for t, term in enumerate(form.scores.operands, 4)
        }
        unrounded = Expression(form.scores.terms, Check.NONE)
        tensors, dtype = 4 + len(read), node.output.dtype
        is_half = dtype_of(node, 0) == dtype_of(node, 1) == dtype_of(node, 2) in HALF_TYPES
        has_cores = resources.gpu.architecture >= _TENSOR_CORE_ARCHITECTURE
        self._body = TENSOR_CORES if is_half and has_cores else SCALAR
        source = self._body.source.substitute(
            queries=self._body.queries_per_block,
            half=C_TYPES[dtype_of(node)],
            depth=self._depth,
            features=self._features,
            tensors=tensors,
            query=element(1, dtype_of(node, 0), "at(1, query, d)"),
            key=element(2, dtype_of(node, 1), "at(2, start + k, d)"),
            value=element(3, dtype_of(node, 2), "at(3, start + k, f)"),
            score=emit_expression(unrounded, read.__getitem__, "dot"),
            check_score=check("score", form.scores.stored),
            zero_nan_rows=int(form.zero_nan_rows),
            output=element(0, dtype, "at(0, query, f)"),
            mean=narrow("mean", dtype),
            check_output=check("widen(y)", check_for(node.output)),
        )
        self._function = Function(resources, source, tensors, 5 + 5 * tensors, THREADS)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        node, form = self.node, self._form
        sizes, integers = [], []
        for value, shape, heads in zip(
            (node.output, *map(node.input, range(3))),
            (outputs[0], *inputs[:3]),
            (form.output, form.query, form.key, form.value),
            strict=True,
        ):
            strides, missing = strides_of(shape, value.layout), 4 - len(shape)
            sizes.append([1] * missing + [shape[axis] for axis in heads.axes])
            integers += [*[0] * missing, *(strides[axis] for axis in heads.axes), heads.group]
        (batch, head_count, queries, features), (keys, depth) = sizes[0], sizes[2][2:]
        if (sizes[1][2], sizes[3][2]) != (queries, keys) or not keys:
            raise Unfit("the scores are broadcast or empty")
        if depth > self._depth or features > self._features:
            raise Unfit("the heads are too wide")
        check_sizes((batch, head_count, queries))
        views = operand_views(node, form.scores, inputs, (batch, head_count, queries, keys))
        integers += [number for view in views for number in (*view.strides, 1)]
        refs = [OUTPUT, *(Ref("input", index) for index in range(3)), *(v.ref for v in views)]
        blocks = batch * head_count * -(-queries // self._body.queries_per_block)
        integers = [head_count, queries, keys, depth, features, *integers]
        return CudaLaunch([self._function.command(blocks, THREADS, refs, integers)])
