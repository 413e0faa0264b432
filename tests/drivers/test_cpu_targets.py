"""Every kernel family compiles for processors that this one need not be."""

import numpy as np
import pytest

from gerund.drivers.contract import DriverOptions
from gerund.drivers.cpu import scheduler
from gerund.drivers.cpu.driver import CpuDriver
from gerund.drivers.cpu.families import FAMILIES
from gerund.drivers.cpu.jit import Compiler, write_tile
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.kernels import statistics
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.packing import PackedConstants
from tests.classical.peer import ml, node_of
from tests.classical.predictor_calls import PREDICTOR_CALLS
from tests.drivers.few_bit_models import tied_embedding
from tests.drivers.nodes import integers, sample
from tests.lower.lowering import lowered, model_of, tasks
from tests.runtime.decoders import decoder

AVX512 = ("avx", "avx2", "avx512bw", "avx512f", "avx512vl", "avx512vnni", "f16c", "fma", "sse2")
# With the number that an ELF header has for the architecture.
TARGETS = {
    "arm64": (Machine("aarch64-unknown-linux-gnu", "neoverse-n1", ("dotprod", "neon"), 4, 32), 183),
    "avx512": (Machine("x86_64-unknown-linux-gnu", "cascadelake", AVX512, 16, 32), 62),
}

PREDICTORS = ("trees-boosted", "linear-classifier-2-SOFTMAX", "svm-3-classes-1-NONE")
OF_DECODERS = ("Attention", "GroupQueryAttention", "RotaryEmbedding")
EVERY_FAMILY = """
    a = Conv<pads=[1,1,1,1]>(image, filters)
    b = Conv<group=32>(a, depthwise)
    c = Conv(b, pointwise)
    split = Reshape(c, in_groups)
    dealt = Transpose<perm=[0,2,1,3,4]>(split)
    shuffled = Reshape(dealt, whole)
    d = MaxPool<kernel_shape=[2,2]>(shuffled)
    e = Resize(d, , scales)
    f = LRN<size=3>(e)
    g = InstanceNormalization(f, ones, ones)
    long = Conv(a, long_filters)
    pooled = GlobalAveragePool(g)

    steps = QuantizeLinear(image, step)
    restored = DequantizeLinear(steps, step)
    byte_filters = DequantizeLinear(filter_bytes, step)
    summed_bytes = Conv(restored, byte_filters)
    requantized = QuantizeLinear(summed_bytes, step)

    h = Gather(table, ids)
    i = MatMul(h, weights)
    j = Gelu(i)
    k = LayerNormalization(j, ones, ones)
    keys = Transpose<perm=[0,2,1]>(k)
    scores = MatMul(k, keys)
    shares = Softmax(scores)
    attended = MatMul(shares, k)
    history = GRU<hidden_size=4>(k, of_input, of_state)
    signal = Flatten(k)
    spectra = STFT(signal, axis, ones)
    l, scale, zero = DynamicQuantizeLinear(attended)
    m = MatMulInteger(l, bytes, zero)
    n = Cast<to=10>(m)
    o = Pad(n, pads)
    p = Sin(o)
    q = CumSum(p, axis)
    r = Trilu(q)
    s = LogSoftmax(r)
    t = Transpose(s)
    summed = ReduceSum(t)
    picked = GatherND(table, ids)
    best, places = TopK(q, one)
    counted = Range(axis, limit, axis)
"""


@pytest.fixture(scope="module")
def nodes():
    inputs = {"image": sample((1, 32, 28, 28)), "ids": np.zeros((4, 1), np.int64)}
    inputs["limit"] = np.array(5)
    constants = {
        "filters": sample((32, 32, 3, 3)),
        "long_filters": sample((2, 32, 1, 16)),
        "depthwise": sample((32, 1, 3, 3)),
        "pointwise": sample((32, 32, 1, 1)),
        "in_groups": integers(1, 2, 16, 26, 26),
        "whole": integers(1, 32, 26, 26),
        "scales": np.float32([1, 1, 2, 2]),
        "ones": np.ones(32, np.float32),
        "table": sample((9, 32)),
        "weights": sample((32, 32)),
        "of_input": sample((1, 12, 32)),
        "of_state": sample((1, 12, 4)),
        "bytes": sample((32, 32), "int8"),
        "step": np.float32(0.5),
        "filter_bytes": sample((64, 32, 3, 3), "int8"),
        "pads": integers(1, 1, 1, 1, 1, 1),
        "one": integers(1),
        "axis": np.array(1),
    }
    outputs = "requantized pooled summed picked best places counted history spectra long"
    model = model_of(EVERY_FAMILY, inputs, constants, outputs, opset=20)
    classical = [PREDICTOR_CALLS[name] for name in PREDICTORS]
    classical.append(ml("Imputer", sample((2, 3)), imputed_value_floats=[1.0]))
    driver = CpuDriver(DriverOptions(threads=1))
    try:
        # A layer's attention and rotations are enough of each decoder.
        decoders = [tasks(lowered(decoder(form), driver)) for form in ("grouped", "concat")]
        kinds = {n.op_type: n for nodes in decoders for n in nodes if n.op_type in OF_DECODERS}
        kinds |= {n.op_type: n for n in tasks(lowered(tied_embedding(), driver))}
        return [*tasks(lowered(model, driver)), *map(node_of, classical), *kinds.values()]
    finally:
        driver.close()


class CrossCompiler(Compiler):
    """Stands in for the JIT, and loads nothing."""

    def __init__(self, machine, architecture):
        super().__init__(machine)
        self.architecture = architecture

    def function(self, write):
        _, code = self.object_code("foreign", write)
        assert code[:4] == b"\x7fELF"
        assert int.from_bytes(code[18:20], "little") == self.architecture
        # An intrinsic that LLVM does not know would be left as a call.
        assert b"\0llvm." not in code
        return 1

    def tile_function(self, spec, guard):
        return self.function(lambda: write_tile(spec, self.machine, guard))


@pytest.mark.parametrize("target", TARGETS)
def test_every_family_compiles(target, nodes):
    context = Context(CrossCompiler(*TARGETS[target]), PackedConstants(), threads=2, guard=True)
    used = set()
    for node in nodes:
        family = next(family for family in FAMILIES if family.supports(node))
        assert family.prepare(node, context)
        used.add(family)
    assert used == set(FAMILIES)
    assert all(statistics.compile_for(context, np.dtype(np.float32)))


@pytest.mark.parametrize("write", [scheduler.write_worker, scheduler.write_replay])
def test_the_scheduler_compiles_for_arm64(write):
    compiler = CrossCompiler(*TARGETS["arm64"])
    assert compiler.function(lambda: write(compiler.machine))
