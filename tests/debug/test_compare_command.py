import re

import numpy as np
import pytest

from gerund.format.recording import RecordingWriter
from gerund.wire.exchanges import Exchange
from gerund.wire.records import Record
from gerund_client.cli.debug.differences import difference
from tests.cli.gectl import gectl
from tests.debug.networks import half_inputs, half_precision, image, save, transformer
from tests.runtime.support import parse


@pytest.mark.parametrize("reference", [[], ["onnxruntime"], ["emulator"], ["--reference-O0"]])
def test_sides_that_agree(tmp_path, reference):
    path = save(transformer(), tmp_path / "net")
    compared = gectl("compare", path, *reference, "--random", "--check", "--json").json
    assert len(compared["tensors"]) == len(transformer().graph.node)
    assert max(tensor["relative_l2"] for tensor in compared["tensors"]) < 1e-5


def test_the_first_operator_to_diverge_is_named_and_plotted(tmp_path):
    changed = transformer(nudge=0.05)
    (node,) = (node for node in changed.graph.node if node.output == ["product"])
    node.name = "<script>alert(1)</script>"
    paths = save(changed, tmp_path / "changed"), save(transformer(), tmp_path / "net")
    report = tmp_path / "report.html"
    shown = gectl("compare", *paths, "--random", "--html", report, "--check", status=1).out
    assert "First to diverge: MatMul '<script>alert(1)</script>' (relative L2 0." in shown
    page = report.read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert page.count("<tr id=") == page.count("<circle") - 1 == len(changed.graph.node)
    assert not re.search(r'src=|url\(|href="[^#]', page)


def test_an_overflow_that_fusion_avoids_is_a_divergence(tmp_path):
    path = save(half_precision(), tmp_path / "halves")
    np.savez(tmp_path / "inputs.npz", **half_inputs(x=300))
    options = ("--reference-O0", "--inputs", tmp_path / "inputs.npz", "--json")
    compared = gectl("compare", path, *options).json
    assert compared["first"]["op_name"] == "Pow_square"
    assert compared["first"]["problem"] == "NaN or Inf differs in 32 elements"
    assert not any(t["diverges"] for t in compared["tensors"] if t["tensor_name"] == "masked")


def test_random_numbers_are_no_divergence(tmp_path):
    text = "net (float[64] x) => (float[64] y) { noise = RandomNormalLike(x)  y = Add(x, noise) }"
    shown = gectl("compare", save(parse(text), tmp_path / "net"), "--random").out
    assert "No operator diverges by itself" in shown and "different random numbers" in shown


def test_the_measures():
    def compare(ours, theirs):
        return difference(Record("tensor"), np.array(ours), np.array(theirs), tolerance=0.01)

    found = compare([4e200, 3e200, np.nan], [3e200, 4e200, np.nan])
    assert (found.cosine, found.relative_l2, found.max_error) == pytest.approx(
        (0.96, 2**0.5 / 5, 1e200)
    )
    assert not compare([1e-9], [0]).diverges
    assert compare([1, 2], [[1, 2]]).problem == "its shape is [2], against [1, 2]"


def test_sides_that_cannot_be_compared(tmp_path):
    path = save(transformer(), tmp_path / "net")
    (empty := tmp_path / "empty").mkdir()
    assert "not a whole dump" in gectl("compare", path, empty, "--random", status=1).err
    assert "needs an ONNX file" in gectl("compare", empty, "onnxruntime", status=1).err


def test_a_model_s_folder_is_a_side_and_a_recording_is_its_input(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    save(transformer(), folder / "model")
    writer = RecordingWriter(traffic := tmp_path / "traffic")
    for batch in (1, 2, 3):
        writer.add(Exchange(image(batch), {}))
    shown = gectl("compare", folder, "--inputs", traffic).out
    assert "folder on cpu against folder on ONNX Runtime" in shown
    assert "the first of 3 recorded requests; --check compares them all" in shown
    assert "worst of 3 requests" in gectl("compare", folder, "--inputs", traffic, "--check").out
    changed = save(transformer(nudge=0.05), tmp_path / "changed")
    assert "diverge: MatMul" in gectl("compare", changed, folder, "--inputs", traffic).out
    assert "goes after --inputs" in gectl("compare", changed, traffic, status=2).err
