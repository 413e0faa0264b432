"""Attention with a running softmax, so that the scores never reach memory."""

from collections.abc import Sequence
from string import Template

from gerund.drivers.cuda.device import Device
from gerund.drivers.cuda.emitter import (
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
from gerund.drivers.cuda.kernels.elementwise import operand_views
from gerund.drivers.cuda.library import Unfit
from gerund.graph import Node, Value
from gerund.lower.expression import Check, Expression, check_for
from gerund.lower.forms import Attention, Heads
from gerund.ops.operator import dtype_of
from gerund.plan.layouts import strides_of
from gerund.plan.tasks import Sizes

# What fits the 48 KiB of shared memory that every GPU has.
_MOST_FEATURES = 128
_THREADS, _QUERIES_PER_BLOCK = 128, 16

# Each warp has four queries. Over a tile of 32 keys, a lane scores one key against them, and then
# mixes the values of one feature in 32. Every tensor has four strides and a group of heads.
_BODY = Template("""
  __shared__ f32 keys[32][$depth + 1], values[32][$features];
  __shared__ Quad<f32> queries[4][$depth], weights[4][32];
  const int heads = a.n[0], query_count = a.n[1], key_count = a.n[2];
  const int depth = a.n[3], features = a.n[4], blocks = (query_count + 15) / 16;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int pair = blockIdx.x / blocks, first = blockIdx.x % blocks * 16 + warp * 4;
  int base[$tensors];
#pragma unroll
  for (int t = 0; t < $tensors; t++) {
    const int* w = a.n + 5 + 5 * t;
    base[t] = pair / heads * w[0] + pair % heads / w[4] * w[1];
  }
  const auto at = [&](int t, int row, int column) {
    return base[t] + row * a.n[7 + 5 * t] + column * a.n[8 + 5 * t];
  };
  // Queries past the end repeat the last, so that every warp reaches every barrier.
  for (int d = lane; d < depth; d += 32)
    for (int q = 0; q < 4; q++) {
      const int query = least(first + q, query_count - 1);
      queries[warp][d].lane[q] = widen($query);
    }
  f32 peak[4] = {-INF, -INF, -INF, -INF}, total[4] = {}, mixed[$features / 32][4] = {};
  for (int start = 0; start < key_count; start += 32) {
    const int count = least(32, key_count - start);
    __syncthreads();
    for (int k = warp; k < count; k += 4) {
      for (int d = lane; d < depth; d += 32) keys[k][d] = widen($key);
      for (int f = lane; f < $features; f += 32) values[k][f] = f < features ? widen($value) : 0;
    }
    __syncthreads();
    const int own = least(lane, count - 1), key = start + own;
    f32 dots[4] = {};
#pragma unroll 8
    for (int d = 0; d < depth; d++) {
      const Quad<f32> x = queries[warp][d];
      const f32 y = keys[own][d];
#pragma unroll
      for (int q = 0; q < 4; q++) dots[q] = fmaf(x.lane[q], y, dots[q]);
    }
    Quad<f32> weight;
#pragma unroll
    for (int q = 0; q < 4; q++) {
      const int query = least(first + q, query_count - 1);
      const f32 score = $score;
      $check_score
      const f32 higher = greatest(peak[q], across_warp(score, Greatest()));
      const f32 origin = higher == -INF ? 0 : higher, decay = exp(peak[q] - origin);
      weight.lane[q] = lane < count ? exp(score - origin) : 0;
      peak[q] = higher;
      total[q] = fmaf(total[q], decay, weight.lane[q]);
#pragma unroll
      for (int part = 0; part < $features / 32; part++) mixed[part][q] *= decay;
    }
    weights[warp][lane] = weight;
    __syncwarp();
#pragma unroll 8
    for (int k = 0; k < count; k++) {
      const Quad<f32> x = weights[warp][k];
#pragma unroll
      for (int part = 0; part < $features / 32; part++) {
        const f32 y = values[k][part * 32 + lane];
#pragma unroll
        for (int q = 0; q < 4; q++) mixed[part][q] = fmaf(x.lane[q], y, mixed[part][q]);
      }
    }
  }
#pragma unroll
  for (int q = 0; q < 4; q++) {
    const f32 sum = across_warp(total[q], Plus());
    const bool is_undefined = !(sum > 0);
    // A model that cleans its weights provides for a row that is all masked.
    bad |= $zero_nan_rows ? sum != sum : is_undefined;
#pragma unroll
    for (int part = 0; part < $features / 32; part++) {
      const int query = first + q, f = part * 32 + lane;
      if (query < query_count && f < features) {
        const f32 mean = $zero_nan_rows && is_undefined ? 0 : mixed[part][q] / sum;
        const auto y = $output = $mean;
        $check_output
      }
    }
  }""")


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

    def __init__(self, node: Node, device: Device) -> None:
        super().__init__(node, device)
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
        body = _BODY.substitute(
            depth=self._depth,
            features=self._features,
            tensors=tensors,
            query=element(1, dtype_of(node, 0), "at(1, query, d)"),
            key=element(2, dtype_of(node, 1), "at(2, start + k, d)"),
            value=element(3, dtype_of(node, 2), "at(3, start + k, f)"),
            score=emit_expression(unrounded, read.__getitem__, "dots[q]"),
            check_score=check("score", form.scores.stored),
            zero_nan_rows=int(form.zero_nan_rows),
            output=element(0, dtype, "at(0, query, f)"),
            mean=narrow("mean", dtype),
            check_output=check("widen(y)", check_for(node.output)),
        )
        self._function = Function(device, body, tensors, 5 + 5 * tensors, _THREADS)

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
        blocks = batch * head_count * -(-queries // _QUERIES_PER_BLOCK)
        integers = [head_count, queries, keys, depth, features, *integers]
        return CudaLaunch([self._function.step(blocks, _THREADS, refs, integers)])
