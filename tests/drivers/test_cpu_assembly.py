"""The inner loops and the blocking that other processors get, which cannot be timed here."""

import re
from dataclasses import replace

import pytest

from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.kernels.matmul.blocks import Problem, plan_blocks
from gerund.drivers.cpu.kernels.matmul.microkernel import panel_width
from gerund.drivers.cpu.machine import cache_sizes
from tests.drivers.assembly import MACHINES, Specs, multiplying_loops, prepare
from tests.lower.lowering import model_of, normal


def product(columns=384):
    return model_of("y = MatMul(x, w)", {"x": normal(1, 16, 384)}, {"w": normal(384, columns)})


def convolution(filters, side):
    weights = {"w": normal(filters, 64, side, side)}
    return model_of("y = Conv(x, w)", {"x": normal(1, 64, 30, 30)}, weights)


def attention():
    body = "t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"
    return model_of(body, {name: normal(2, 16, 32) for name in "qkv"})


# The model, its spec, whether it is in bfloat16, and its tallest tile's sums on AVX-512.
KERNELS = {
    "product": (product, "MultiplyBlocks", False, 24),
    "product-bf16": (product, "MultiplyBlocks", True, 24),
    "strassen": (product, "MultiplyByStrassen", False, 24),
    "direct": (lambda: convolution(64, 1), "WindowProduct", False, 24),
    "direct-bf16": (lambda: convolution(96, 1), "WindowProduct", True, 12),
    "winograd": (lambda: convolution(64, 3), "WinogradProduct", False, 12),
    "attention": (attention, "AttendMany", False, 12),
}
QUICK = {
    ("zen4", "product-bf16"),
    ("ice-lake", "product"),
    ("sapphire-rapids", "strassen"),
    ("neoverse-n1", "product"),
    ("neoverse-v2", "product-bf16"),
}
CASES = [
    pytest.param(cpu, kernel, marks=() if (cpu, kernel) in QUICK else pytest.mark.models)
    for cpu, machine in MACHINES.items()
    for kernel, (_, _, bfloat16, _) in KERNELS.items()
    if machine.multiplies_bfloat16 or not bfloat16
]


@pytest.mark.parametrize(("cpu", "kernel"), CASES)
def test_inner_loops_keep_full_width_sums_in_registers(cpu, kernel):
    machine, (model, name, bfloat16, sums) = MACHINES[cpu], KERNELS[kernel]
    loops = multiplying_loops(prepare(model(), machine, bfloat16=bfloat16)[1].named(name), machine)
    if machine.is_x86:
        wanted, register = "vdpbf16ps" if bfloat16 else "vfmadd231ps", r"%zmm\d+$"
    else:
        wanted, register, sums = "bfdot" if bfloat16 else "fmla", r"^v\d+\.4s", 24
    tiles = [loop for loop in loops if loop.is_tile]
    # The tiles of 16 rows are 6, 5 and 5 high.
    assert {sums, sums * 5 // 6} <= {len(loop.accumulators) for loop in tiles}
    for loop in tiles:
        assert not re.search(r"%rsp|\bsp\b", loop.text), loop.text
        for mnemonic, operands in loop.multiplications:
            assert mnemonic == wanted
            assert re.search(register, operands)
    if name == "MultiplyBlocks":
        # However few tiles share the work, they fetch at least every other line of the weights.
        lines = panel_width(machine) // 16 * 4
        for loop in tiles:
            assert not loop.is_unrolled or len(re.findall("prefetch|prfm", loop.text)) >= lines // 2


def blocks_on(machine, rows):
    problem = Problem(rows, 384, 1536, 1536 * panel_width(machine), 1)
    return plan_blocks(Context(Specs(machine), None, 2, True), 1, problem), problem


@pytest.mark.parametrize("cpu", MACHINES)
def test_a_short_product_is_shared_evenly_in_chunks_that_suit_l1(cpu):
    machine = MACHINES[cpu]
    blocks, problem = blocks_on(machine, 16)
    assert blocks.row_blocks == 1
    assert blocks.groups * blocks.group_panels * panel_width(machine) == 384
    assert blocks.tiles(problem) % 2 == 0
    assert machine.l1_bytes // 2 < blocks.chunk * panel_width(machine) * 4 < machine.l1_bytes


def test_a_larger_l2_takes_taller_blocks():
    large = MACHINES["sapphire-rapids"]
    small = replace(large, l2_bytes=256 << 10)
    assert [blocks_on(m, 128)[0].block_rows for m in (small, large)] == [64, 128]


@pytest.mark.parametrize(
    ("cpu", "rows", "columns", "spec"),
    [
        ("neoverse-v2", 64, 1536, "MultiplyByStrassen"),
        ("ice-lake", 64, 1536, "MultiplyBlocks"),
        ("ice-lake", 128, 1536, "MultiplyByStrassen"),
        # Three pairs of panels would leave one of two threads idle for half of the time.
        ("ice-lake", 128, 384, "MultiplyBlocks"),
        # Zen 4 multiplies at half of Ice Lake's rate, so less work pays.
        ("zen4", 48, 1536, "MultiplyBlocks"),
        ("zen4", 64, 1536, "MultiplyByStrassen"),
        ("zen4", 128, 384, "MultiplyByStrassen"),
    ],
)
def test_strassen_needs_more_work_on_wider_vectors(cpu, rows, columns, spec):
    kernel, specs = prepare(product(columns), MACHINES[cpu])
    launch = kernel.bind([(1, rows, 384), (384, columns)], [(1, rows, columns)], [None, None])
    # A product's first argument is the function that sums it.
    assert [type(specs[p.integers[0]]).__name__ for p in launch.phases if p.tiles] == [spec]


@pytest.mark.parametrize(("filters", "width"), [(24, 32), (64, 64), (96, 32), (100, 64)])
def test_a_convolution_takes_the_panels_that_waste_least(filters, width):
    assert prepare(convolution(filters, 1), MACHINES["zen4"])[1][0].width == width


@pytest.mark.parametrize(
    ("cpu", "channels", "bfloat16", "name"),
    [
        ("neoverse-v2", 256, False, "winograd"),
        ("zen4", 128, False, "winograd"),
        ("zen4", 256, False, "direct"),
        ("zen4", 128, True, "direct bf16"),
    ],
)
def test_winograd_on_a_small_image_depends_on_the_machine(cpu, channels, bfloat16, name):
    inputs, weights = {"x": normal(1, channels, 9, 9)}, {"w": normal(channels, channels, 3, 3)}
    model = model_of("y = Conv(x, w)", inputs, weights)
    assert prepare(model, MACHINES[cpu], bfloat16=bfloat16)[0].name == f"conv {name}"


def test_cache_sizes_come_from_sysfs(tmp_path):
    assert cache_sizes(tmp_path / "absent") == (32 << 10, 512 << 10)
    caches = [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "1280K"), (3, "", "")]
    for index, values in enumerate(caches):
        (folder := tmp_path / f"index{index}").mkdir()
        for name, value in zip(("level", "type", "size"), values, strict=True):
            (folder / name).write_text(f"{value}\n")
    assert cache_sizes(tmp_path) == (48 << 10, 1280 << 10)
