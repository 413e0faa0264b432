"""What every driver must do, through the driver contract alone."""

import time

import numpy as np
import pytest

from gerund.drivers import open_driver
from gerund.drivers.contract import DriverOptions, TaskFault
from gerund.errors import GerundError
from gerund.plan.tasks import (
    ARENA,
    CONSTANT,
    Buffer,
    CopyTask,
    EventRecord,
    EventWait,
    HostTask,
    KernelTask,
    StatisticsTask,
    Task,
)
from tests.drivers.nodes import integers, make_node, sample

X = sample((50_001,))


@pytest.fixture
def driver(device):
    opened = open_driver(device, DriverOptions(threads=3))
    opened.reserve(1 << 20)
    yield opened
    opened.close()


def slot(index, like=X):
    return Buffer(f"slot{index}", like.dtype, like.shape, None, index)


def in_arena(index):
    return Buffer(f"arena{index}", X.dtype, X.shape, None, ARENA, index << 18)


def task(driver, op_type, inputs, output, *, host=False):
    node = make_node(op_type, [np.zeros(buffer.shape, buffer.dtype) for buffer in inputs])
    common = (op_type, 0, node, tuple(inputs), (output,))
    kernel = None if host else driver.prepare([node]).get(node)
    if kernel is None:
        return HostTask(*common)
    launch = kernel.bind([buffer.shape for buffer in inputs], [output.shape], [None] * len(inputs))
    return KernelTask(*common, kernel, launch, None)


def chain(driver):
    """Computes |2x + 1| from slot 0 into slot 1, with every kind of task."""
    ones = Buffer("ones", X.dtype, X.shape, None, CONSTANT, data=np.ones_like(X))
    return driver.distribute([
        task(driver, "Add", [slot(0), slot(0)], in_arena(0)),
        EventRecord("record", 0, 0),
        EventWait("wait", 0, 0),
        task(driver, "Add", [in_arena(0), ones], in_arena(1), host=True),
        task(driver, "Abs", [in_arena(1)], in_arena(2)),
        CopyTask("copy", 0, in_arena(2), slot(1)),
    ])  # fmt: skip


def test_slots_bind_at_launch_and_the_arena_may_move(driver):
    program = chain(driver)
    for scale in (1, 2, 3):
        x, y = X * scale, np.empty_like(X)
        assert list(program.launch([x, y], 0)) == []
        np.testing.assert_array_equal(y, abs(2 * x + 1))
        driver.reserve(scale << 22)


def test_tasks_are_timed_in_order_on_the_monotonic_clock(driver):
    program, seconds = chain(driver), np.zeros((6, 2))
    before = time.monotonic()
    program.launch([X, np.empty_like(X)], 0, seconds=seconds)
    moments = [before, *seconds.ravel(), time.monotonic()]
    assert moments == sorted(moments)


def test_the_guard_names_the_tasks_and_forgets_afterwards(driver):
    program, x = chain(driver), X.copy()
    x[-1] = 3e38
    assert list(program.launch([x, np.empty_like(X)], 0)) == [0, 3, 4]
    assert list(program.launch([X, np.empty_like(X)], 0)) == []


def test_a_fault_stops_the_run_and_leaves_the_program_usable(driver):
    picked, copied = np.zeros(2, np.float32), np.zeros(2, np.float32)
    program = driver.distribute([
        CopyTask("copy", 0, slot(0), in_arena(0)),
        task(driver, "Gather", [in_arena(0), slot(1, integers(0, 0))], slot(2, picked)),
        CopyTask("copy", 0, slot(2, picked), slot(3, picked)),
    ])  # fmt: skip
    with pytest.raises(TaskFault, match=r"Gather 'n': index 60000 .*\[-50001, 50000\]") as fault:
        program.launch([X, integers(1, 60_000), picked, copied], 0)
    assert (fault.value.position, fault.value.code) == (1, "invalid_argument")
    assert not copied.any()
    program.launch([X, integers(1, -1), picked, copied], 0)
    np.testing.assert_array_equal(copied, X[[1, -1]])


def statistics(driver, x):
    found = np.full(6, np.nan)
    driver.distribute([StatisticsTask("look", 0, slot(0, x), slot(1, found))]).launch([x, found], 0)
    return found


@pytest.mark.parametrize(
    "dtype",
    ["float32", "float64", "float16", "bfloat16", "int8", "uint32", "int64", "bool", "float8_e5m2"],
)
def test_statistics(driver, dtype):
    for size in (1, 31, 16_385, 200_003):
        x = sample((size,), dtype)
        wide = x.astype(np.float64)
        wanted = [wide.min(), wide.max(), wide.sum(), wide @ wide, 0, 0]
        np.testing.assert_allclose(statistics(driver, x), wanted, 1e-11)


def test_statistics_count_non_finite_elements_apart(driver):
    x = np.full(50_001, 3e38, np.float32)
    x[[0, 7, 30_000, -1]] = np.nan, np.inf, -np.inf, np.nan
    big = float(x[1])
    np.testing.assert_allclose(
        statistics(driver, x), [big, big, 49_997 * big, 49_997 * big**2, 2, 2]
    )
    assert statistics(driver, x[:0]).tolist() == [np.inf, -np.inf, 0, 0, 0, 0]
    assert statistics(driver, x[:1]).tolist() == [np.inf, -np.inf, 0, 0, 1, 0]


def test_an_empty_copy_and_an_empty_program(driver):
    none = X[:0]
    copy = driver.distribute([CopyTask("copy", 0, slot(0, none), slot(1, none))])
    assert list(copy.launch([none, none.copy()], 0)) == []
    assert list(driver.distribute([]).launch([], 0)) == []


def test_an_unknown_task_type_fails_the_distribution(driver):
    with pytest.raises(GerundError, match="no handler for Task 'odd'"):
        driver.distribute([Task("odd", 0)])


def test_releasing_and_closing_twice(driver):
    program = chain(driver)
    for _ in range(2):
        program.release()
        driver.close()
    assert program.release() is None
