import itertools

import numpy as np
import pytest

from gerund.drivers.contract import TaskFault
from tests.drivers.harness import WIDTHS, run_node
from tests.drivers.nodes import assert_like_numpy, integers, make_node, run_operator, sample

CHANNELS_LAST = (0, 2, 3, 1)
LAYOUTS = list(itertools.product([None, CHANNELS_LAST], repeat=2))


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("dtype", ["float32", "uint8", "float16", "int64"])
def test_transpose(lanes, dtype):
    for shape, perm in [
        ((67, 531), (1, 0)),
        ((3, 100), (1, 0)),
        ((2, 33, 3, 70), (0, 2, 1, 3)),
        ((9, 3, 2, 17), (3, 1, 2, 0)),
        ((1, 1), (1, 0)),
    ]:
        x = sample(shape, dtype)
        found = run_operator("Transpose", x, perm=perm, lanes=lanes)
        np.testing.assert_array_equal(found, x.transpose(perm))


@pytest.mark.parametrize(("source", "target"), LAYOUTS)
def test_every_copy_in_every_layout(source, target):
    x = sample((2, 19, 9, 13))
    where = {"layouts": [source], "layout": target}
    assert_like_numpy("Relayout", x, **where)
    assert_like_numpy("Transpose", x, perm=(0, 3, 1, 2), **where)
    assert_like_numpy("Split", x, integers(3, 0, 16), axis=1, outputs=3, **where)
    assert_like_numpy("Concat", x, x[:, :0], x[:, :1], x, axis=1, **where)
    assert_like_numpy("Concat", x, x[..., :5], axis=-1, **where)
    assert_like_numpy("Slice", x, integers(1, 2), integers(18, 99), integers(1, 3), **where)
    assert_like_numpy("Pad", x, integers(0, 1, 2, 0, 0, 3, 0, 40), **where)


@pytest.mark.parametrize("lanes", WIDTHS)
def test_runs_of_every_short_length(lanes):
    for length in (*range(1, 10), 15, 16, 17, 24, 31, 32, 33, 47, 49, 65):
        x = sample((3, length + 1))
        found = run_operator("Slice", x, integers(1), integers(99), integers(1), lanes=lanes)
        np.testing.assert_array_equal(found, x[:, 1:])
        bounds = integers(-1), integers(0), integers(1), integers(-1)
        np.testing.assert_array_equal(run_operator("Slice", x, *bounds, lanes=lanes), x[:, :0:-1])


def test_slice_with_steps():
    x = sample((50, 40, 30))
    bounds = integers(-1, 3, 29), integers(-99, 38, 2), integers(0, 1, 2), integers(-1, 5, -3)
    np.testing.assert_array_equal(run_operator("Slice", x, *bounds), x[::-1, 3:38:5, 29:2:-3])


def test_repeating():
    assert_like_numpy("Expand", sample((30, 1, 1)), integers(2, 1, 20, 37))
    assert_like_numpy("Expand", sample((1, 21), "bool"), integers(5, 1))
    assert_like_numpy("Tile", sample((3, 1, 9)), integers(2, 11, 3))
    assert_like_numpy("ConstantOfShape", integers(300, 77), value=np.float32([2.5]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    x = sample((4, 6, 21))
    for pads in [(1, 2, 20, 3, 0, 9), (0, -1, 2, -2, 3, -5), (0,) * 6]:
        assert_like_numpy("Pad", x, integers(*pads), np.float32(7).reshape(()), mode=mode)


@pytest.mark.parametrize("lanes", WIDTHS)
def test_gather(lanes):
    x = sample((30, 20, 41))
    for axis in range(3):
        indices = sample((7, 9), "int64") % 40 - 20
        found = run_operator("Gather", x, indices, axis=axis, lanes=lanes)
        np.testing.assert_array_equal(found, x.take(indices, axis))
        indices = sample((5, 20, 33), "int32") % 40 - 20
        assert_like_numpy("GatherElements", x, indices, axis=axis, lanes=lanes)


@pytest.mark.parametrize("op_type", ["Gather", "GatherElements"])
@pytest.mark.parametrize("index", [5, -6, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_faults_without_touching_memory(op_type, index):
    arrays = [sample((5,)), integers(0, index, 4)]
    with pytest.raises(TaskFault, match=rf"{op_type} 'n': index {index} .* \[-5, 4\]"):
        run_node(make_node(op_type, arrays), arrays, shapes=[(3,)])


def test_gather_from_an_empty_axis_faults():
    arrays = [sample((0, 8)), integers(0)]
    with pytest.raises(TaskFault, match="index 0"):
        run_node(make_node("Gather", arrays), arrays, shapes=[(1, 8)])


def test_copies_trip_the_guard_and_keep_every_bit():
    x = sample((40, 40), "float16")
    assert not run_node(make_node("Transpose", [x]), [x])[1]
    x.view(np.uint16)[7, 9] = 0x7C01
    (found,), tripped = run_node(make_node("Transpose", [x]), [x])
    assert tripped
    assert found.tobytes() == x.T.tobytes()


def test_gather_nd_and_scatter_nd():
    x = sample((6, 7, 8, 21))
    for depth in (1, 2, 4):
        indices = sample((6, 50, depth), "int64") % 12 - 6
        updates = sample((6, 50, *x.shape[depth:]), seed=1)
        assert_like_numpy("GatherND", x, indices)
        assert_like_numpy("GatherND", x, indices[..., :3], batch_dims=1)
        assert_like_numpy("ScatterND", x, indices, updates)
    assert_like_numpy("ScatterND", x, indices[:0], updates[:0])


@pytest.mark.parametrize("op_type", ["GatherND", "ScatterND"])
def test_one_bad_index_of_a_tuple_faults(op_type):
    arrays = [sample((3, 5)), integers(2, 4, 2, 5).reshape(2, 2), sample((2,))]
    arrays, shape = (arrays, (3, 5)) if op_type == "ScatterND" else (arrays[:2], (2,))
    with pytest.raises(TaskFault, match=rf"{op_type} 'n': index 5 .* \[3, 5\]"):
        run_node(make_node(op_type, arrays), arrays, shapes=[shape])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("op_type", ["DepthToSpace", "SpaceToDepth"])
def test_blocks_between_depth_and_space(op_type, mode):
    assert_like_numpy(op_type, sample((2, 18, 6, 39)), blocksize=3, mode=mode)


@pytest.mark.parametrize("upper", [0, 1])
def test_triangles(upper):
    x = sample((3, 170, 43))
    assert_like_numpy("Trilu", x, upper=upper)
    for shift in (-(2**63), -5, 7, 2**63 - 1):
        assert_like_numpy("Trilu", x, np.array(shift), upper=upper)
