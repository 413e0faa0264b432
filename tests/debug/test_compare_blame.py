"""Which operator `gectl compare` blames, and which elements it looks at."""

import numpy as np
import pytest
from onnx import numpy_helper

from gerund.format.dump_folder import DumpFolder
from gerund.wire.records import INPUT, Record
from tests.cli.gectl import gectl
from tests.debug.networks import every_value, save, with_weights
from tests.runtime.support import floats, parse


def compared(folder, ours, theirs, inputs, *options):
    np.savez(folder / "in.npz", **inputs)
    paths = save(ours, folder / "ours"), save(theirs, folder / "theirs")
    options = ("--inputs", folder / "in.npz", "--device", "emulator", "--json", *options)
    return gectl("compare", *paths, *options).json


def chain(*factors):
    text = """net (float[4] x) => (float[4] y) {
        a = Mul(x, p)  b = Mul(a, a)  c = Mul(b, q)  y = Mul(c, r) }"""
    return with_weights(text, **{n: np.float32(f) for n, f in zip("pqr", factors, strict=True)})


def test_own_and_inherited_errors_are_told_apart(tmp_path):
    found = compared(tmp_path, chain(1.008, 1.005, 1.2), chain(1, 1, 1), {"x": floats(4)})
    inherited = 1.008**2 - 1
    assert [(t["own_error"], t["inherited_error"]) for t in found["tensors"]] == [
        pytest.approx(pair, abs=1e-5)
        for pair in (
            (0.008, 0),
            (0, inherited),
            (0.005, inherited),
            (0.2, (1 + inherited) * 1.005 - 1),
        )
    ]
    assert [t["diverges"] for t in found["tensors"]] == [False, True, True, True]
    assert found["first"]["op_name"] == "Mul_y"


@pytest.mark.parametrize(
    ("factors", "blamed"),
    [((1.002, 1.008, 1.003), "Mul_c"), ((1.02, 1, 1.5), "Mul_y"), ((1.1, 1, 1.15), "Mul_a")],
)
def test_the_blame_among_several_errors(tmp_path, factors, blamed):
    found = compared(tmp_path, chain(*factors), chain(1, 1, 1), {"x": floats(4)})
    assert found["first"]["op_name"] == blamed


def test_an_error_counts_by_its_effect_on_the_outputs(tmp_path):
    found = compared(tmp_path, chain(1.1, 1, 1.15), chain(1, 1, 1), {"x": floats(4)})
    effects = [t["effect"] for t in found["tensors"] if t["is_origin"]]
    assert effects == pytest.approx([1.1**2 - 1, 0.15], abs=1e-5)


def test_a_relu_that_quantisation_absorbed_is_no_error(tmp_path):
    head = "net (float[64] x) => (float[64] y)"
    plain = parse(head + "{ negated = Neg(x)  active = Relu(negated)  y = Abs(active) }")
    quantised = parse(
        head
        + """<float scale = {0.02}, uint8 zero = {0}> {
        active = Neg(x)  q = QuantizeLinear(active, scale, zero)
        back = DequantizeLinear(q, scale, zero)  y = Abs(back) }"""
    )
    found = compared(tmp_path, quantised, plain, {"x": floats(64)}, "--tolerance", 0.05)
    assert found["first"] is None and len(found["tensors"]) == 2


def test_a_loop_that_inherits_its_error_is_not_blamed(tmp_path):
    text = """net (float[4] x) => (float[4] y) <int64 turns = {2}> {
        a = Mul(x, p)
        y = Loop(turns, , a) <body = body (int64 i, bool on, float[4] u) => (bool go, float[4] v) {
            go = Identity(on)  v = Mul(u, u) }> }"""
    sides = (with_weights(text, p=np.float32(p)) for p in (1.1, 1))
    assert compared(tmp_path, *sides, {"x": floats(4)})["first"]["op_name"] == "Mul_a"


def test_padded_positions_can_be_left_out(tmp_path):
    text = """net (int64[b, n] ids, int64[b, n] mask) => (float[b, n, n] y) {
        rows = Gather(table, ids)  turned = Transpose <perm = [0, 2, 1]> (rows)
        y = MatMul(rows, turned) }"""
    table, ids = floats(5, 3), np.array([[1, 2, 0], [3, 0, 0]])
    inputs, theirs = (
        {"ids": ids, "mask": (ids > 0).astype(np.int64)},
        with_weights(text, table=table),
    )

    def first(row, *options):
        changed = table.copy()
        # The last column is as far along its axis as a padded position is along the other.
        changed[row, 2] += 1
        ours = with_weights(text, table=changed)
        return compared(tmp_path, ours, theirs, inputs, *options)["first"]

    assert first(0) and not first(0, "--mask", "mask")
    assert first(3, "--mask", "mask")["op_name"] == "Gather_rows"


def test_one_wrong_index_is_counted_and_diverges(tmp_path):
    text = "net (int64[3] x) => (int64[3] y) { y = Add(x, step) }"
    sides = (with_weights(text, step=np.array(step)) for step in ([0, 0, 1], [0, 0, 0]))
    assert compared(tmp_path, *sides, {"x": np.full(3, 2**60)})["first"]["mismatches"] == 1


def test_activations_are_matched_by_module(tmp_path):
    text = """net (float[2, 4] x) => (float[2, 4] y) {
        product = MatMul(x, w)  active = Relu(product)  again = MatMul(active, v)  y = Tanh(again)
    }"""
    x, w, v = floats(2, 4), floats(4, 4), floats(4, 4)
    model = with_weights(text, w=w * 2, v=v)
    for node, module in zip(model.graph.node, ("block/fc", "block", "head", "head"), strict=True):
        node.name = f"/wrapper/{module}/{node.op_type}"
    active = np.maximum(2 * x @ w, 0)
    # The exporter folded `norm`, which doubles, into the weights of `fc`.
    saved = {"block.fc": x @ w, "block.norm": 2 * x @ w, "block": active, "pool": floats(3)}
    np.savez(tmp_path / "torch.npz", x=x, **saved, head=np.tanh(active @ v))

    def result():
        path = save(model, tmp_path / "net")
        return gectl("compare", path, tmp_path / "torch.npz", "--device", "emulator", "--json").json

    sound = result()
    assert [t["tensor_name"] for t in sound["tensors"]] == ["product", "active", "y"]
    assert (sound["first"], sound["unmatched_modules"]) == (None, ["pool"])
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(v / 2, "v"))
    assert result()["first"]["module"] == "wrapper.head"


def test_check_covers_every_step_of_a_dump(tmp_path):
    folder = DumpFolder(tmp_path / "dump")
    for step in range(3):
        inputs = {"x": floats(4) + step}
        served = every_value(chain(1, 2 if step == 2 else 1, 1), inputs)
        for name, array in (inputs | served).items():
            kind = INPUT if name in inputs else "Mul"
            folder.add(Record("tensor", step=step, op_type=kind, tensor_name=name, array=array))
    folder.close()
    command = ("compare", save(chain(1, 1, 1), tmp_path / "net"), tmp_path / "dump", "--check")
    found = gectl(*command, "--device", "emulator", "--json", status=1).json
    assert (found["request"], found["first"]["op_name"]) == ("step 2", "Mul_c")
    gectl(*command, "--device", "emulator", "--step", 1)
