import numpy as np
import pytest

from gerund import Session
from gerund.graph.builder import GraphBuilder
from tests.drivers.harness import WIDTHS
from tests.lower.lowering import check_native, lowered, model_of, normal, task_types

CHANNELS_LAST = (0, 2, 3, 1)
X = {"x": normal(2, 8, 6, 5)}
CONSTANTS = {"w": normal(8, 8, 1, 1), "v": normal(8, 8, 1, 1, seed=1)}


def laid_out(body, constants=None, inputs=X, **options):
    return check_native(model_of(body, inputs, CONSTANTS | (constants or {}), **options), inputs)


def relaid(graph):
    return [node.input(0).name for node in graph.nodes() if node.op_type == "Relayout"]


def test_the_layout_changes_only_at_the_ends_of_a_network():
    body = """
        a = Conv(x, w)
        b = MaxPool<kernel_shape=[2,2]>(a)
        c = Sigmoid(b)
        d = Concat<axis=1>(b, c)
        e = Slice(d, starts, ends, axes)
        f = Pad<mode="edge">(e, pads)
        g = Resize(f, , scales)
        y = Conv(g, v)
    """
    constants = {
        "starts": np.array([3]),
        "ends": np.array([11]),
        "axes": np.array([1]),
        "pads": np.array([0, 0, 1, 0, 0, 0, 0, 2]),
        "scales": np.array([1, 1, 2, 2], np.float32),
    }
    graph = laid_out(body, constants)
    assert relaid(graph) == ["x", "y"]
    assert {v.layout for v in graph.values() if v.name in set("abcdefg")} == {CHANNELS_LAST}
    assert all(value.layout is None for value in (*graph.inputs, *graph.outputs.values()))


def test_a_value_is_relaid_once_for_all_its_consumers():
    body = "a = Conv(x, w) b = Conv(x, v) y = Flatten(a) z = Softmax<axis=2>(a)"
    assert sorted(relaid(laid_out(body, outputs="a b y z"))) == ["a", "b", "x"]


def test_an_image_of_few_channels_is_read_as_it_lies():
    inputs = {"x": normal(1, 3, 6, 5)}
    body = "a = Conv(x, stem) b = GlobalAveragePool(a) y = Flatten(b)"
    assert relaid(laid_out(body, {"stem": normal(8, 3, 3, 3)}, inputs)) == []


def test_transposes_around_a_channels_last_model_need_no_relayout():
    inputs = {"x": normal(2, 6, 5, 8)}
    body = "a = Transpose<perm=[0,3,1,2]>(x) b = Conv(a, w) y = Transpose<perm=[0,2,3,1]>(b)"
    assert task_types(laid_out(body, inputs=inputs)) == ["Transpose", "Conv", "Transpose"]


def test_a_gate_for_each_channel_needs_no_relayout():
    body = """a = Conv(x, w) m = ReduceMean<axes=[2,3]>(a) g = Conv(m, v) s = Sigmoid(g)
              b = Mul(a, s) y = ReduceMax<axes=[2,3], keepdims=0>(b)"""
    assert relaid(laid_out(body)) == ["x"]


def test_constants_stay_row_major_beside_channels_last_values():
    body = "a = Conv(x, w) b = Add(a, image) c = Concat<axis=0>(b, image) y = Conv(c, v)"
    graph = laid_out(body, {"image": normal(2, 8, 6, 5, seed=1)})
    assert relaid(graph) == ["x", "y"]


SHUFFLE = "a = Reshape(x, split) b = Transpose<perm={perm}>(a) y = Reshape(b, merge)"


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize(("groups", "size"), [(2, 3), (3, 19), (4, 34)])
def test_a_channel_shuffle_is_one_channels_last_task(groups, size, lanes):
    inputs = {"x": normal(2, groups * size, 6, 5)}
    constants = {"split": np.array([2, groups, size, 6, 5]), "merge": np.array([2, -1, 6, 5])}
    graph = check_native(
        model_of(SHUFFLE.format(perm=[0, 2, 1, 3, 4]), inputs, constants), inputs, lanes
    )
    assert task_types(graph) == ["Relayout", "Transpose", "Relayout"]


@pytest.mark.parametrize(
    ("split", "perm", "merge"),
    [
        ([2, 2, 4, 6, 5], [0, 2, 1, 4, 3], [2, 8, 6, 5]),
        ([2, 2, 6, 4, 5], [0, 2, 1, 3, 4], [2, 8, 6, 5]),
        ([2, 2, 4, 6, 5], [0, 2, 1, 3, 4], [2, 4, 12, 5]),
    ],
)
def test_near_misses_of_a_channel_shuffle_are_plain_transposes(split, perm, merge):
    graph = laid_out(
        SHUFFLE.format(perm=perm), {"split": np.array(split), "merge": np.array(merge)}
    )
    assert task_types(graph) == ["Transpose"]


def test_a_target_without_channels_last_gets_no_layouts():
    graph = lowered(model_of("y = Conv(x, w)", X, CONSTANTS))
    assert {value.layout for value in graph.values()} == {None}


def test_a_convolution_reads_a_variable_before_and_after_it_is_assigned():
    builder, (initial, x) = GraphBuilder(), (normal(2, 8, 6, 5, seed=1), X["x"])
    state, weights = builder.variable("state", initial), builder.constant(CONSTANTS["w"])
    builder.output("before", builder.op("Conv", state, weights))
    builder.assign(state, builder.op("Conv", builder.input("x", x.dtype, x.shape), weights))
    builder.output("after", builder.op("Conv", state, weights))
    with Session(device="cpu") as session:
        session.add_graph(1, builder.build())
        found = session.run_graph(1, X)

    def mixed(image):
        return np.einsum("oc,nchw->nohw", CONSTANTS["w"][:, :, 0, 0], image)

    np.testing.assert_allclose(found["before"], mixed(initial), atol=1e-4)
    np.testing.assert_allclose(found["after"], mixed(mixed(x)), atol=1e-4)
