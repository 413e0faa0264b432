"""Tiny decoders in a real daemon, and what ONNX Runtime makes of the same tokens."""

import numpy as np
import onnx

from gerund.wire.generation import Generated
from gerund.wire.messages import error_of
from gerund_client.generation import generation_call
from tests.daemon.harness import PATIENCE
from tests.daemon.support import Raw, info_of, paused
from tests.runtime.decoders import WORDS, decoder, first_inputs, words
from tests.runtime.support import run_onnxruntime

# The products of this word with itself overflow, so prompts leave it out and requests ban it.
HUGE = WORDS - 1
SAFE = {"logit_bias": {HUGE: -100}}
GREEDY = {"temperature": 0, **SAFE}
# Seeded tokens of a temperature this high vary enough to show a wrong cache.
SEEDED = {"temperature": 8, "seed": 5, **SAFE}


def tiny_decoder(form, **options):
    model = decoder(form, **options)
    embeddings = next(t for t in model.graph.initializer if t.name == "embeddings")
    table = onnx.numpy_helper.to_array(embeddings).copy()
    table[HUGE] *= 1e20
    embeddings.CopyFrom(onnx.numpy_helper.from_array(table, "embeddings"))
    return model


def load(daemon, model, name, **options):
    onnx.save(model, path := daemon.folder / f"{name}.onnx")
    with daemon.client() as client:
        return client.load(path, name=name, threads=1, **options)


def prompt_of(count, seed=0):
    return [word % HUGE for word in words(count, seed)]


def peer_tensor(model, tokens, name="logits"):
    """From one run on the whole sequence, with the tensor marked as an output."""
    marked = onnx.ModelProto()
    marked.CopyFrom(model)
    if name != "logits":
        marked.graph.output.append(onnx.ValueInfoProto(name=name))
    return run_onnxruntime(marked, first_inputs(model, tokens))[name]


def assert_greedy(model, prompt, tokens):
    logits = peer_tensor(model, [*prompt, *tokens[:-1]])[0, len(prompt) - 1 :]
    assert tokens == logits[:, :HUGE].argmax(1).tolist()


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, strict=True)


def usage(client, name):
    return client.inspect(name)["generation"]


def together(daemon, name, requests):
    """Each request's result or error. All reach the worker before its first step."""
    with daemon.client() as client, Raw(daemon) as raw:
        with paused(info_of(client, name).worker_pid):
            for call_id, request in enumerate(requests, 1):
                call = generation_call(name, request_id=str(call_id - 1), **request)
                raw.send(call | {"id": call_id})
            raw.settle()
        return [outcome_of(raw.reply(call_id + 1)) for call_id in range(len(requests))]


def outcome_of(reply):
    return error_of(reply.header) or Generated.from_wire(reply.header["result"], reply.payload)


def records_until(subscription, tokens):
    """The records of the steps that take so many tokens, without their ends."""
    records = []
    while tokens > 0:
        record = subscription.get(PATIENCE)
        if record.kind == "step_end":
            tokens -= len(record.tokens)
        else:
            records.append(record)
    return records
