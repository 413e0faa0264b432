import numpy as np
import pytest

from gerund.graph import GraphBuilder
from gerund_client import GerundError
from tests.cli.gectl import gectl
from tests.debug.networks import (
    half_inputs,
    half_precision,
    logarithm,
    read_step,
    safe_inputs,
    traps,
    vector,
)


@pytest.fixture
def trapped(serve, device):
    return serve(f"traps-{device}", traps(), device=device)


def overflow_of(client, name, inputs):
    with client.subscribe(name, overflow=True, data="tensor") as stream:
        outputs = client.infer(name, inputs, request_id="planted")
        assert outputs.tripped
        record = stream.get(60)
    assert (record.kind, list(record.request_ids)) == ("overflow", ["planted"])
    assert outputs.tripped[0] == record.op_name
    return record


@pytest.mark.parametrize(
    ("planted", "op_name", "cause"),
    [
        ({"chain": -2}, "Log_logged", "nan"),
        ({"chain": -1}, "Log_logged", "inf"),
        ({"chain": -0.5}, "Sqrt_rooted", "nan"),
        # Sigmoid, Relu and Tanh hide these three from the outputs.
        ({"hidden": 100}, "Exp_grown", "inf"),
        ({"rows": 1e38}, "MatMul_product", "inf"),
        ({"narrow": 70000}, "Cast_halved", "inf"),
        ({"q": 1e20}, "MatMul_scores", "inf"),
        ({"mask": -np.inf}, "Softmax_chances", "nan"),
        ({"carried": 1e5}, "Mul_squared", "inf"),
        ({"picture": 1e37}, "Conv_convolved", "inf"),
        ({"halves": 5000}, "MatMul_half_product", "inf"),
        ({"hidden": np.inf}, "hidden", "input"),
        ({"mask": np.nan}, "mask", "input"),
    ],
)
def test_the_first_operator_to_make_it_is_blamed(client, trapped, planted, op_name, cause):
    record = overflow_of(client, trapped, safe_inputs(**planted))
    assert (record.op_name, record.cause) == (op_name, cause)
    assert record.stats.nan_count == np.isnan(record.array).sum()
    assert record.stats.inf_count == np.isinf(record.array).sum()
    assert record.stats.nan_count + record.stats.inf_count
    assert not any(np.isnan(operand.array).any() for operand in record.inputs)


def test_a_loop_body_is_blamed_with_its_iteration_and_inputs(client, trapped):
    record = overflow_of(client, trapped, safe_inputs(carried=1e5))
    assert record.iteration == (2,)
    np.testing.assert_allclose(record.inputs[0].array, [1e20, 1e20], rtol=1e-6)


def test_a_padding_mask_of_minus_infinity_raises_no_alarm(client, trapped):
    assert not client.infer(trapped, safe_inputs(mask=[0] * 5 + [-np.inf] * 3)).tripped


def test_a_fault_leaves_a_report(client, trapped):
    with pytest.raises(GerundError, match="Gather_looked_up"):
        client.infer(trapped, safe_inputs(ids=[3, 99]), request_id="faulty")
    group = client.overflows(trapped)[0]
    report = client.overflow_report(group.reports[-1].id)
    assert (group.op_name, group.cause, report.request_ids) == (
        "Gather_looked_up",
        "fault",
        ("faulty",),
    )
    assert report.record.inputs[1].array.tolist() == report.inputs["ids"].array.tolist() == [3, 99]


def test_an_ordinary_subscriber_hears_of_an_overflow_after_the_tensors(client, trapped):
    with client.subscribe(trapped, tensors=["grown"]) as stream:
        client.infer(trapped, safe_inputs(hidden=100))
        tensor, overflow = read_step(stream)
    assert (tensor.stats.inf_count, overflow.op_name) == (8, "Exp_grown")
    assert np.isnan(tensor.stats.max)
    assert overflow.array is None and overflow.inputs[0].stats.max == 100


def test_float16_is_rounded_at_every_operator_at_level_0(client, serve, device):
    name = serve(f"unfused-{device}", half_precision(), device=device, optimisation=0)
    with client.subscribe(name, tensors=["masked"]) as stream:
        assert not client.infer(name, half_inputs()).tripped
        (masked,) = read_step(stream)
    assert (masked.stats.inf_count, masked.masked) == (8, True)
    record = overflow_of(client, name, half_inputs(x=300))
    assert (record.op_name, record.dtype, record.inputs[0].stats.max) == (
        "Pow_square",
        "float16",
        300,
    )
    assert "90000, beyond float16's 65504" in record.message


def test_a_dump_shows_no_inf_that_the_fused_run_did_not_have(client, serve):
    name = serve("fused", half_precision())
    with client.subscribe(name, ops=["*"], data="tensor") as stream:
        outputs = client.infer(name, half_inputs(x=300))
        records = {record.tensor_name: record for record in read_step(stream)}
    assert not outputs.tripped
    np.testing.assert_allclose(outputs["y"], 1, rtol=1e-3)
    assert not any(record.stats.inf_count for record in records.values() if not record.masked)
    assert (records["square"].dtype, records["square"].stats.max) == ("float32", 90000)
    assert records["root"].dtype == "float16"


def test_diagnosis_replays_variables_and_the_seed_and_assigns_nothing(
    client, serve, dump_daemon, tmp_path
):
    b = GraphBuilder()
    x, count = b.input("x", "float32", [1]), b.variable("count", [3.0], "float32")
    noise = b.op("RandomUniform", shape=[4], low=1.0, high=2.0, name="noise")
    b.output("y", b.op("Div", noise, count, name="share"))
    b.output("left", b.snapshot(b.assign(count, b.op("Sub", count, x))))
    b.output("drawn", noise)
    name = serve("stateful", b.build())
    answers = [client.infer(name, vector(1)) for _ in range(5)]
    assert [answer["left"].item() for answer in answers] == [2, 1, 0, -1, -2]
    assert [bool(answer.tripped) for answer in answers] == [False, False, False, True, False]
    (group,) = client.overflows(name)
    report = client.overflow_report(group.reports[0].id)
    assert (group.op_name, report.variables["count"].array.tolist()) == ("share", [0])
    np.testing.assert_array_equal(report.record.inputs[0].array, answers[3]["drawn"])

    gectl("overflow", name, "--out", tmp_path, "--socket", dump_daemon.socket)
    (saved,) = tmp_path.glob("*/inputs.npz")
    replay = dump_daemon.folder / "stateful.gem", "--inputs", saved
    assert "Div 'share' made 4 Inf" in gectl("run", *replay, "-o", tmp_path / "same.npz").err
    gectl("run", *replay, "--seed", 0, "-o", tmp_path / "other.npz")
    with np.load(tmp_path / "same.npz") as same, np.load(tmp_path / "other.npz") as other:
        assert same["left"] == other["left"] == -1
        assert same["drawn"].tolist() == answers[3]["drawn"].tolist() != other["drawn"].tolist()


def test_options_reject_non_finite_outputs_and_keep_inputs_out_of_reports(client, serve):
    name = serve("strict", logarithm(), reject_non_finite=True, save_inputs=False, guard=False)
    assert client.infer(name, vector(1))["y"] == 0
    with pytest.raises(GerundError, match="'y' holds NaN or Inf: Log 'Log_logged' made") as caught:
        client.infer(name, vector(1, -7))
    assert caught.value.code == "non_finite"
    report = client.overflow_report(client.overflows(name)[0].reports[0].id)
    assert report.inputs["x"].stats.min == -7
    assert all(r.array is None for r in (report.inputs["x"], report.record, *report.record.inputs))


def test_a_fault_in_every_request_does_not_hide_a_rare_one_in_another_task(client, trapped):
    client.overflows(trapped, clear=True)
    for number in range(12):
        planted = {"chain": -2, "hidden": 100} | ({"carried": 1e5} if number == 10 else {})
        tripped = client.infer(trapped, safe_inputs(**planted), request_id=str(number)).tripped
        assert ("Mul_squared" in tripped) == (number == 10)
    client.infer(trapped, safe_inputs(mask=np.nan, narrow=70000))
    groups = {group.op_name: group for group in client.overflows(trapped)}
    counts = {"Log_logged": 12, "Exp_grown": 12, "Mul_squared": 1, "mask": 1, "Cast_halved": 1}
    assert {name: group.count for name, group in groups.items()} == counts
    assert groups["Mul_squared"].reports[0].request_ids == ("10",)

    # The flood had used up its reports, but clearing gives them back.
    client.overflows(trapped, clear=True)
    client.infer(trapped, safe_inputs(chain=-2))
    assert [len(group.reports) for group in client.overflows(trapped)] == [1]
