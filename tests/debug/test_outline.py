"""The graph as the daemon describes it."""

import pytest

from gerund.wire.outline import Outline
from gerund_client import GerundError
from gerund_client.blocking import BlockingRunner
from gerund_client.operations import Endpoint
from tests.debug.networks import image, read_step, transformer
from tests.runtime.support import parse


def ask(client, op, **fields):
    endpoint = Endpoint(client.socket_path)
    try:
        return BlockingRunner().run(endpoint.ask(op, **fields))
    finally:
        endpoint.close()


def outline(client, name):
    return Outline.unpack(ask(client, "outline", model=name)["outline"])


def wiring(found):
    def names(places):
        return [found.tensors[place].name for place in places]

    return {op.name: (op.op_type, names(op.inputs), names(op.outputs)) for op in found.operators}


def test_it_is_the_files_graph_and_says_which_tensors_are_stored(client, net):
    found = outline(client, net)
    nodes = transformer().graph.node
    assert wiring(found) == {"image": ("Input", [], ["image"])} | {
        f"{n.op_type}_{n.output[0]}": (n.op_type, list(n.input), list(n.output)) for n in nodes
    }
    with client.subscribe(net) as stream:
        client.infer(net, image())
        stored = {record.tensor_name for record in read_step(stream)}
    kinds = {tensor.name: tensor.kind for tensor in found.tensors}
    assert {name for name, kind in kinds.items() if kind == "stored"} == stored | {"image"}
    assert (kinds["chances"], kinds["weights"]) == ("hidden", "weight")
    (y,) = (tensor for tensor in found.tensors if tensor.is_output)
    assert (y.name, y.dtype, y.shape) == ("y", "float32", ("batch", 36, 16))
    tasks = {op.name: op.task for op in found.operators}
    assert tasks["MatMul_scores"] == tasks["Softmax_chances"] != tasks["Conv_conv"]
    assert found.text is None


def test_a_loop_holds_its_body_which_reads_the_values_outside_it(client, serve):
    model = parse("""
        powers (float[2] x, int64 turns) => (float[2] y) {
            factor = Abs(x)
            y = Loop(turns, , x) <body = body (int64 i, bool going, float[2] before)
                                           => (bool still, float[2] after) {
                still = Identity(going)
                after = Mul(before, factor)
            }>
        }""")
    found = outline(client, serve("powers", model))
    inside = {op.name: found.operators[op.holder].name for op in found.operators if op.holder}
    assert inside == {"Identity_still": "Loop_y", "Mul_after": "Loop_y"}
    by_name = {op.name: op for op in found.operators}
    assert by_name["Mul_after"].inputs[1] == by_name["Abs_factor"].outputs[0]
    assert by_name["Mul_after"].outputs[0] in by_name["Loop_y"].inputs


@pytest.mark.parametrize("tokens", [[-1], [2**32], [0] * 4097, ["a"]])
def test_bad_tokens_are_not_spelled(client, net, tokens):
    with pytest.raises(GerundError, match="tokens") as caught:
        ask(client, "spell", model=net, tokens=tokens)
    assert caught.value.code == "invalid_argument"
