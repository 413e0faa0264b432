import numpy as np
import pytest
from onnx import helper

from gerund.compiler import compile_model
from gerund.errors import GerundError
from gerund.format import read_gem, write_gem
from gerund.graph.provenance import module_in_name
from tests.cli.gectl import gectl
from tests.debug.networks import read_step, vector
from tests.runtime.support import parse

# As `torch.onnx.export(dynamo=True)` writes it.
STACK = """File "/home/me/envs/torch/net.py", line 30, in forward
    return self.block(x)
  File "C:\\work\\layers.py", line 12, in forward
    return self.act(x)
  File "/home/me/envs/torch/lib/site-packages/torch/nn/modules/activation.py", line 144, in forward
    return F.relu(input)"""


def annotated():
    model = parse("""net (float[n] x) => (float[n] y) {
        a = Abs(x)  logged = Log(x)  b = Add(a, logged)  y = Softsign(b) }""")
    absolute, log, add, last = model.graph.node
    absolute.name, add.name, last.name = "/blocks.1/Abs", "/blocks.10/inner/Add", "/head/Softsign"
    scopes = repr(["", "blocks.1", "blocks.1.act", "log"])
    notes = {"pkg.torch.onnx.name_scopes": scopes, "pkg.torch.onnx.stack_trace": STACK}
    helper.set_metadata_props(log, notes)
    return model


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("/encoder/layer.3/attention/MatMul_1", "encoder.layer.3.attention"),
        ("/features/features.0/features.0.1/Conv", "features.0.1"),
        ("/layer/layer/Conv", "layer.layer"),
        ("model/dense_1/BiasAdd", "model.dense_1"),
        ("/Relu", ""),
        ("Conv_0", ""),
    ],
)
def test_a_path_gives_the_module(name, module):
    assert module_in_name(name) == module


def test_a_gem_keeps_them_and_expanded_operators_share_them(tmp_path):
    model = annotated()
    model.graph.node[-1].op_type = "MeanVarianceNormalization"
    model.graph.node[-1].attribute.append(helper.make_attribute("axes", [0]))
    write_gem(compile_model(model), tmp_path / "net.gem")
    nodes = read_gem(tmp_path / "net.gem").source.nodes()
    assert [node.provenance for node in nodes[:3]] == [
        ("blocks.1", ""),
        ("blocks.1.act", "layers.py:12"),
        ("blocks.10.inner", ""),
    ]
    assert {node.provenance.module for node in nodes[3:]} == {"head"}


def test_a_module_selects_all_inside_it(client, serve, net):
    name = serve("annotated", annotated())
    with client.subscribe(name, modules=["blocks.1"]) as stream:
        client.infer(name, vector(1, 2))
        found = [(r.tensor_name, r.module, r.source) for r in read_step(stream)]
    assert found == [("a", "blocks.1", ""), ("logged", "blocks.1.act", "layers.py:12")]
    with pytest.raises(GerundError, match=r"no module matches 'iner'; the nearest are 'blocks"):
        client.subscribe(name, modules=["iner"])
    with pytest.raises(GerundError, match="names no modules"):
        client.subscribe(net, modules=["*"])


def test_reports_and_profiles_name_them(client, dump_daemon, serve, tmp_path):
    name, socket = serve("annotated", annotated()), ("--socket", dump_daemon.socket)
    client.infer(name, vector(-1))
    (group,) = client.overflows(name)
    assert (group.module, group.source) == ("blocks.1.act", "layers.py:12")
    assert "layers.py:12" in gectl("overflow", name, *socket).out

    np.savez(tmp_path / "x.npz", **vector(1, 2))
    options = ("--inputs", tmp_path / "x.npz", "--count", 1, "--json", *socket)
    profile = gectl("profile", name, *options).json
    wanted = {node.name or "Log_logged" for node in annotated().graph.node}
    assert profile["tasks"] and {task["op_name"] for task in profile["tasks"]} <= wanted
    outermost = (m["seconds"] for m in profile["modules"] if "." not in m["module"])
    assert sum(outermost) == pytest.approx(profile["task_seconds"])
