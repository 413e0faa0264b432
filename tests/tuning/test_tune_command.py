"""`gectl tune`, with ONNX Runtime as the judge of what it writes."""

import numpy as np
import onnx
import pytest

from gerund.format.recording import RecordingWriter
from gerund.wire.exchanges import Exchange
from tests.cli.gectl import gectl
from tests.debug.networks import save, transformer, with_weights
from tests.runtime.support import run_onnxruntime
from tests.tuning.peer import error_under_onnxruntime


def normal(seed, *shape, scale=1.0):
    return np.random.default_rng(seed).normal(0, scale, shape).astype(np.float32)


def tune(tmp_path, model, target, tolerance, requests, *options, status=0):
    writer = RecordingWriter(tmp_path / "traffic")
    for inputs in requests[1:]:
        writer.add(Exchange(inputs, {}))
    np.savez(tmp_path / "first.npz", **requests[0])
    return gectl(
        *("tune", save(model, tmp_path / "model"), "--to", target, "--tolerance", tolerance),
        *("--inputs", tmp_path / "first.npz", "--inputs", tmp_path / "traffic"),
        *("-o", tmp_path / "tuned.onnx", *options),
        status=status,
    )


def tuned(tmp_path):
    model = onnx.load(tmp_path / "tuned.onnx")
    onnx.checker.check_model(model, full_check=True)
    return model


def with_an_outlier():
    """'touchy' reads one huge channel, which leaves 8 bits no steps for the others."""
    third = normal(3, 32, 32)
    third[0] = 0
    return with_weights(
        """
        net (float[n, 32] x) => (float[n, 32] y) {
            [first] a = MatMul(x, u)
            b = Add(a, spike)
            [touchy] c = MatMul(b, v)
            [last] y = Gemm <transB = 1> (c, w, bias)
        }
        """,
        u=normal(1, 32, 32, scale=0.2),
        spike=np.eye(32, dtype=np.float32)[0] * 300,
        v=third,
        w=normal(4, 32, 32),
        bias=normal(5, 32),
    )


ROWS = [{"x": normal(seed, 8, 32)} for seed in range(10, 16)]


def test_int8_keeps_the_one_operator_that_spoils_the_outputs(tmp_path):
    model = with_an_outlier()
    result = tune(tmp_path, model, "int8", 0.03, ROWS[:4], "--json", "--margin", 0.1).json
    (kept,) = result["kept"]
    assert kept["op_name"] == "touchy" and kept["effect"] > 0.2 and result["requests"] == 4
    found = error_under_onnxruntime(tuned(tmp_path), model, ROWS[:4])
    assert result["error"] == pytest.approx(found, rel=0.02)
    assert error_under_onnxruntime(tuned(tmp_path), model, ROWS[4:]) < 0.03


def test_a_tolerance_out_of_reach_says_how_near_it_came(tmp_path):
    shown = tune(tmp_path, with_an_outlier(), "int8", 1e-5, ROWS, status=1).out
    assert "cannot be met. The nearest is 0.00" in shown
    assert not (tmp_path / "tuned.onnx").exists()


def test_int8_converts_tables_convolutions_and_shared_weights(tmp_path):
    model = with_weights(
        """
        net (int64[n, 6] ids) => (float[n, 6, 16] y) {
            rows = Gather(table, ids)
            mixed = Conv <pads = [1, 1], group = 2> (rows, filters, bias)
            same = Identity(w)
            a = MatMul(mixed, w)
            y = MatMul(a, same)
        }
        """,
        table=normal(0, 50, 16) * np.arange(50, dtype=np.float32)[:, None] ** 0.1,
        filters=normal(1, 6, 3, 3),
        bias=normal(2, 6),
        w=normal(3, 16, 16),
    )
    requests = [{"ids": np.random.default_rng(seed).integers(-50, 50, (3, 6))} for seed in (0, 1)]
    result = tune(tmp_path, model, "int8", 0.05, requests, "--json").json
    assert (result["converted"], result["kept"]) == (4, [])
    assert sum(list(t.dims) == [16, 16] for t in tuned(tmp_path).graph.initializer) == 1
    found = error_under_onnxruntime(tuned(tmp_path), model, requests)
    assert result["error"] == pytest.approx(found, rel=0.02)


def test_float16_keeps_what_overflows_and_what_cancels(tmp_path):
    model = with_weights(
        """
        net (float[n, 32] x) => (float[n, 32] y) <float big = {1000}> {
            a = MatMul(x, u)
            [square] squared = Mul(a, a)
            [mean] variance = ReduceMean <axes = [-1]> (squared)
            [root] scale = Sqrt(variance)
            b = Div(a, scale)
            [up] lifted = Add(b, big)
            [down] c = Sub(lifted, big)
            y = MatMul(c, v)
        }
        """,
        u=normal(1, 32, 32, scale=50),
        v=normal(2, 32, 32),
    )
    shown = tune(tmp_path, model, "fp16", 0.003, ROWS[:4]).out
    kept = {line.split()[0]: line for line in shown.split("\n\n")[0].splitlines()[1:]}
    assert kept.keys() == {"square", "mean", "root", "up", "down"}
    assert "its values reach" in kept["square"] and "alone makes the error 0.1" in kept["up"]
    assert error_under_onnxruntime(tuned(tmp_path), model, ROWS) < 0.003


def test_the_error_is_that_with_every_float16_value_rounded(tmp_path):
    model = with_weights(
        """
        net (float[n, 32] x) => (float[n, 32] y) <float big = {1000}> {
            lifted = Add(x, big)
            y = Sub(lifted, big)
        }
        """
    )
    error = tune(tmp_path, model, "fp16", 0.5, ROWS, "--json").json["error"]
    # Near 1000 float16 has steps of 0.5, whose errors have a deviation of 0.5 / sqrt(12).
    assert error == pytest.approx(0.144, rel=0.15)
    assert error == pytest.approx(error_under_onnxruntime(tuned(tmp_path), model, ROWS), rel=1e-3)


def test_float16_leaves_masks_finite_and_subgraphs_their_types(tmp_path):
    model = with_weights(
        """
        net (float[n, 32] x) => (float[n, 32] y, float[n, 32] scores)
        <float lowest = {-3.4e38}, float zero = {0}, bool yes = {1}> {
            scores = MatMul(x, u)
            hide = Less(x, zero)
            ones = Cast <to = 1> (hide)
            mask = Mul(ones, lowest)
            masked = Add(scores, mask)
            weights = Softmax(masked)
            y = If(yes) <
                then_branch = a () => (float[n, 32] t) { t = Neg(weights) },
                else_branch = b () => (float[n, 32] e) { e = Identity(scores) }>
        }
        """,
        u=normal(1, 32, 32, scale=0.2),
    )
    assert tune(tmp_path, model, "fp16", 0.01, ROWS, "--json").json["kept"] == []
    assert error_under_onnxruntime(tuned(tmp_path), model, ROWS) < 0.01


def test_float16_leaves_alone_the_arithmetic_that_makes_an_index(tmp_path):
    """log(2) / log(16) * 8 is 2 in float32, and just under it with log(16) in float16."""
    model = with_weights(
        """
        net (int64[n] distance) => (float[n, 32] y)
        <float base = {2.7725887}, float buckets = {8}> {
            wide = Cast <to = 1> (distance)
            logarithm = Log(wide)
            share = Div(logarithm, base)
            place = Mul(share, buckets)
            bucket = Cast <to = 7> (place)
            y = Gather(table, bucket)
        }
        """,
        table=normal(1, 9, 32),
    )
    requests = [{"distance": np.array([1, 3])}, {"distance": np.array([5])}]
    assert tune(tmp_path, model, "fp16", 0.01, requests, "--json").json["converted"] == 1
    assert error_under_onnxruntime(tuned(tmp_path), model, [{"distance": np.arange(1, 16)}]) < 1e-3


@pytest.mark.parametrize(("target", "tolerance"), [("fp16", 0.005), ("int8", 0.05)])
def test_gerund_runs_what_it_writes(tmp_path, target, tolerance):
    requests = [{"image": normal(seed, 1, 8, 6, 6)} for seed in range(3)]
    tune(tmp_path, transformer(), target, tolerance, requests)
    options = ("--inputs", tmp_path / "first.npz", "--device", "emulator")
    gectl("run", tmp_path / "tuned.onnx", *options, "-o", tmp_path / "out.npz")
    found, expected = (
        np.load(tmp_path / "out.npz")["y"],
        run_onnxruntime(transformer(), requests[0]),
    )
    assert np.linalg.norm(found - expected["y"]) < tolerance * np.linalg.norm(expected["y"])


def test_inputs_that_do_not_fit_and_overwriting_the_model_are_refused(tmp_path):
    wrong = [{"x": normal(0, 8, 31)}, *ROWS]
    assert "first.npz: " in tune(tmp_path, with_an_outlier(), "int8", 0.1, wrong, status=1).err
    path = tmp_path / "model.onnx"
    options = ("--to", "int8", "--tolerance", 1, "--inputs", tmp_path / "traffic", "-o", path)
    assert "would overwrite" in gectl("tune", path, *options, status=2).err


def test_a_request_that_cannot_run_is_named(tmp_path):
    text = "net (int64[n] i) => (float[n, 16] y) { y = Gather(table, i) }"
    model, requests = with_weights(text, table=normal(0, 4, 16)), [{"i": np.array([3])}]
    failure = tune(tmp_path, model, "int8", 0.1, [*requests, {"i": np.array([4])}], status=1).err
    assert "fails on request 2 of those given" in failure and "index 4" in failure
    options = ("--to", "int8", "--tolerance", 1, "--inputs", tmp_path / "traffic")
    other = save(with_an_outlier(), tmp_path / "other")
    failure = gectl("tune", other, *options, "-o", tmp_path / "out.onnx", status=1).err
    assert "traffic: the model has no input 'i'" in failure
    np.savez(tmp_path / "none.npz")
    options = (*options[:-1], tmp_path / "none.npz", "-o", tmp_path / "out.onnx")
    assert "must hold whole requests" in gectl("tune", other, *options, status=1).err


def test_a_folder_stands_for_its_onnx_file_and_a_gem_for_none(tmp_path):
    (folder := tmp_path / "folder" / "onnx").mkdir(parents=True)
    source, gem = save(with_an_outlier(), folder / "float"), tmp_path / "model.gem"
    np.savez(tmp_path / "in.npz", **ROWS[0])

    def convert(model, output, status):
        options = ("--to", "fp16", "--tolerance", 0.01, "--inputs", tmp_path / "in.npz")
        return gectl("tune", model, *options, "-o", output, status=status)

    assert "would overwrite" in convert(folder.parent, source, 2).err
    assert "with --onnx" in convert(folder.parent, folder / "tuned.onnx", 0).out
    assert error_under_onnxruntime(tuned(folder), with_an_outlier(), ROWS[:1]) < 0.01
    assert "path instead: onnx/float.onnx, onnx/tuned.onnx" in convert(folder.parent, "x", 1).err
    assert "the result is ONNX" in convert(source, gem, 2).err
    gectl("compile", source, "-o", gem)
    assert "is compiled" in convert(gem, tmp_path / "out.onnx", 2).err
