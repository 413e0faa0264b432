"""Generation with real decoders, from their folders."""

import shutil

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer

from benchmarks.models import model_path
from tests.daemon.harness import Daemon
from tests.distances import relative_l2
from tests.generation.support import records_until, together
from tests.models.peer import Decoding, Peer

pytestmark = pytest.mark.models

TEXT = "The old lighthouse keeper climbed the stairs, 灯台の上で, and saw a ship far out at sea. "
HIDDEN_STATES = {
    "smollm2-fp32": "/model/layers.15/input_layernorm/output_3",
    "distilgpt2-optimum": "/transformer/h.3/Add_1_output_0",
}


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture(scope="module", params=[*HIDDEN_STATES, "smollm2-int4"])
def name(request, daemon):
    with daemon.client() as client:
        yield client.load(model_path(request.param), name=request.param).name
        client.unload(request.param)


def with_output(path, tensor, folder):
    model = onnx.load(path, load_external_data=False)
    model.graph.output.append(onnx.ValueInfoProto(name=tensor))
    onnx.save(model, folder / path.name)
    for weights in path.parent.glob("*.data"):
        shutil.copy(weights, folder)
    return folder / path.name


def test_greedy_tokens_and_hidden_states_are_onnx_runtimes(daemon, name, tmp_path):
    if not (tensor := HIDDEN_STATES.get(name)):
        pytest.skip("the two round a four-bit model's activations differently")
    tokenizer = Tokenizer.from_file(str(model_path(name) / "tokenizer.json"))
    prompt = tokenizer.encode(TEXT + "He").ids
    peer = Peer(with_output(model_path(name) / "model.onnx", tensor, tmp_path))
    steps = [outputs for _, outputs in Decoding(peer, np.array([prompt]), 64).steps(24)]
    options = {"max_tokens": 24, "temperature": 0, "ignore_stop_tokens": True}
    with (
        daemon.client() as client,
        client.subscribe(name, tensors=[tensor], data="tensor", lossless=True) as live,
    ):
        answer = client.generate(name, TEXT + "He", **options)
        records = records_until(live, len(prompt) + 23)
    assert answer.tokens == [outputs["logits"][0, -1].argmax() for outputs in steps]
    assert answer.text == tokenizer.decode(answer.tokens)
    found = np.concatenate([record.array for record in records], 1)
    wanted = np.concatenate([outputs[tensor] for outputs in steps], 1)
    assert found.shape == wanted.shape
    assert max(map(relative_l2, found[0], wanted[0])) < 1e-4


def test_neither_seven_others_nor_a_subscriber_change_a_bit(daemon, name):
    requests = [
        {"prompt": f"{number}. " + (TEXT * 3)[: 20 * number], "max_tokens": 10, "logprobs": 2}
        | {"seed": number, "temperature": number % 2}
        for number in range(8)
    ]
    among_others = [answer.choices for answer in together(daemon, name, requests)]
    with daemon.client() as client:
        assert client.inspect(name)["generation"]["takes_turns"] is None
        assert [client.generate(name, **request).choices for request in requests] == among_others
        # The weights of attention take a run for each sequence, with its whole prompt.
        with client.subscribe(name, ops=["*.2/*Softmax"], data="tensor", lossless=True) as live:
            watched = together(daemon, name, requests[2:4])
            weights = live.get(60).array
    assert [answer.choices for answer in watched] == among_others[2:4]
    np.testing.assert_allclose(weights.sum(3), 1, rtol=1e-5)
