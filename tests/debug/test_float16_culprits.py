import numpy as np

from gerund.compiler import compile_model
from gerund.runtime.api import LoadOptions
from gerund.runtime.debug.diagnosis import explain
from gerund.runtime.loading import load_model
from tests.cli.gectl import gectl
from tests.debug.networks import save
from tests.runtime.support import parse

# At 300, `square` passes 65504, `back` is 300 again, and `y` passes it for good.
TEXT = """net (T[8] x, T[8] gain) => (T[8] y) {
    square = Mul(x, x)  back = Div(square, x)  y = Mul(back, gain) }"""
INPUTS = dict.fromkeys(("x", "gain"), np.full(8, 300, np.float16))


def test_each_command_names_the_first_operator_to_leave_the_range(tmp_path):
    half, single = (parse(TEXT.replace("T[", f"{t}[")) for t in ("float16", "float"))
    found = []
    for level in (0, 1):
        with load_model(compile_model(half, optimisation=level), LoadOptions("cpu")) as model:
            found.append(explain(model, INPUTS, model.run(INPUTS)))
    assert [record.op_name for record in found] == ["Mul_square", "Mul_y"]
    note = "Mul 'Mul_square' leaves float16's range first"
    assert note in found[1].message and note not in found[0].message

    np.savez(tmp_path / "in.npz", **INPUTS)
    paths = save(half, tmp_path / "half"), save(single, tmp_path / "single")
    shown = gectl("compare", *paths, "--inputs", tmp_path / "in.npz").out
    assert "First to diverge: Mul 'Mul_y'" in shown and note in shown
