"""A `StatisticsTask`: blocks summarise parts, one block joins them, and then bins are counted."""

from gerund.drivers.cuda.emitter import element
from gerund.drivers.cuda.kernel import OUTPUT, Command, Function, Ref, check_sizes, clearing
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import DType

_THREADS = 256
_MOST_BLOCKS = 512
_PER_THREAD = 16
SCRATCH_BYTES = _MOST_BLOCKS * 6 * 8

_START = """
  f64 s[6] = {INF, -INF, 0, 0, 0, 0};
  for (i64 i = thread_number(); i < a.n[0]; i += gridDim.x * blockDim.x) {"""
_END = """
  }
  s[0] = across(blockDim.x, s[0], Least());
  s[1] = across(blockDim.x, s[1], Greatest());
#pragma unroll
  for (int k = 2; k < 6; k++) s[k] = across(blockDim.x, s[k], Plus());
  if (threadIdx.x == 0)
#pragma unroll
    for (int k = 0; k < 6; k++) ((f64*)a.p[0])[blockIdx.x * 6 + k] = s[k];"""
_JOIN = """
    const f64* part = (f64*)a.p[1] + i * 6;
    s[0] = least(s[0], part[0]);
    s[1] = greatest(s[1], part[1]);
#pragma unroll
    for (int k = 2; k < 6; k++) s[k] += part[k];"""


class Statistics:
    def __init__(self, resources: CudaResources, dtype: DType) -> None:
        summarise = f"""
    const f64 x = widen({element(1, dtype, "i")});
    if (is_finite(x)) {{
      s[0] = least(s[0], x);
      s[1] = greatest(s[1], x);
      s[2] += x;
      s[3] += x * x;
    }} else {{
      s[4] += x != x;
      s[5] += x == x;
    }}"""
        # Whole numbers add up exactly, so the order of the atomics does not show.
        count_bins = f"""
  f64* s = (f64*)a.p[0];
  if (thread_number() >= a.n[0]) return;
  const f64 x = widen({element(1, dtype, "thread_number()")}), width = s[1] / 2 - s[0] / 2;
  if (!is_finite(x)) return;
  const int bin = width > 0 ? (int)((x / 2 - s[0] / 2) / width * a.n[1]) : 0;
  atomicAdd(s + 6 + least(bin, a.n[1] - 1), 1.0);"""
        self._resources, self._count_bins = resources, count_bins
        self._summarise = Function(resources, _START + summarise + _END, 2, 1)
        self._join = Function(resources, _START + _JOIN + _END, 2, 1)

    def commands(self, count: int, bins: int) -> list[Command]:
        check_sizes((count,))
        commands = self._six_numbers(count)
        if bins:
            commands.append(clearing(self._resources, Ref("output", offset=6 * 8), bins * 8))
        if bins and count:
            # Few ask for a histogram, so it is not compiled at load.
            function = Function(self._resources, self._count_bins, 2, 2)
            commands.append(function.spread(count, (OUTPUT, Ref("input")), (bins,)))
        return commands

    def _six_numbers(self, count: int) -> list[Command]:
        blocks = min(-(-count // (_THREADS * _PER_THREAD)), _MOST_BLOCKS)
        if blocks <= 1:
            return [self._summarise.command(1, _THREADS, (OUTPUT, Ref("input")), (count,))]
        return [
            self._summarise.command(blocks, _THREADS, (Ref("scratch"), Ref("input")), (count,)),
            self._join.command(1, _THREADS, (OUTPUT, Ref("scratch")), (blocks,)),
        ]
