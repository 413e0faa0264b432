"""Caches that grow in place, in the decoders that exporters write, against ONNX Runtime."""

import numpy as np
import pytest

from benchmarks.models import model_path
from gerund import Session
from gerund.compiler import compile_model
from gerund.runtime.decoding import Decoder
from gerund.runtime.model import LoadedModel
from tests.distances import relative_l2
from tests.models.peer import Decoding, Peer
from tests.runtime.support import floats

pytestmark = pytest.mark.models

HEAD_SIZE = 64


@pytest.mark.parametrize("name", ["distilgpt2-optimum", "smollm2-fp32"])
def test_sequences_of_different_lengths_share_steps(name):
    path, prompts = model_path(name) / "model.onnx", [range(400, 463), range(900, 903)]
    peer = Peer(path)
    wanted = [list(Decoding(peer, np.array([p]), HEAD_SIZE).steps(4)) for p in prompts]
    with LoadedModel(compile_model(path)) as model:
        decoder = Decoder(model, 1024)
        assert decoder.obstacle is None
        caches = [decoder.new_cache() for _ in prompts]
        for steps in zip(*wanted, strict=True):
            tokens = [request["input_ids"][0] for request, _ in steps]
            found = decoder.step(list(zip(caches, tokens, strict=True)))
            assert not found.tripped
            for logits, (_, answer) in zip(found.logits, steps, strict=True):
                assert relative_l2(logits, answer["logits"][0]) < 1e-4


@pytest.mark.parametrize("name", ["distilgpt2-optimum", "smollm2-fp32"])
def test_a_long_prompt_in_the_same_step_changes_no_bit(name):
    with LoadedModel(compile_model(model_path(name) / "model.onnx")) as model:
        decoder, text = Decoder(model, 1024), range(400, 470)
        cache = decoder.new_cache()
        alone = [decoder.step([(cache, part)]).logits[0] for part in (text[:-1], text[-1:])]
        work = [(decoder.new_cache(), range(900, 1001)), (decoder.new_cache(), text)]
        np.testing.assert_array_equal(decoder.step(work).logits[1], np.concatenate(alone))


def test_whispers_merged_decoder_keeps_both_its_caches():
    path = model_path("whisper-tiny") / "decoder_model_merged.onnx"
    hidden, prompt = floats(1, 1500, 384), np.array([[50258, 50259, 50359]])
    decoding = Decoding(Peer(path), prompt, HEAD_SIZE, encoder_hidden_states=hidden)
    kept = None
    with Session() as session:
        session.add_graph(1, path)
        for request, wanted in decoding.steps(5):
            pasts = [name for name in request if name.startswith("past")]
            keep = {name.replace("past_key_values", "present"): name for name in pasts}
            if kept:
                keep = {
                    name if "encoder" in name else output: name for output, name in keep.items()
                }
                request = {name: request[name] for name in ("input_ids", "use_cache_branch")}
            keep["encoder_hidden_states"] = "encoder_hidden_states"
            step = session.run_graph(1, request, outputs=["logits"], keep=keep, kept=kept)
            kept = step.kept
            assert relative_l2(step["logits"], wanted["logits"]) < 1e-4
