"""Models as their makers' tools leave them, through a daemon, against ONNX Runtime."""

import io
import shutil
import subprocess
import wave

import numpy as np
import pytest
from tokenizers import Tokenizer

from benchmarks.models import model_path, sample_inputs
from tests.distances import relative_l2
from tests.models.peer import Decoding, Peer, assert_close

pytestmark = pytest.mark.models

PROMPT = "The quick brown fox jumps over the lazy dog, and then"
HEAD_SIZE = 64


def tokenizer_of(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def prompt_for(folder):
    return np.array([tokenizer_of(folder).encode(PROMPT).ids])


def texts():
    padded = sample_inputs("minilm", 3, 50)
    padded["attention_mask"][1, 20:] = padded["attention_mask"][2, 3:] = 0
    return sample_inputs("minilm", 1, 1), sample_inputs("minilm", 1, 128), padded


@pytest.mark.parametrize(
    ("name", "file", "requests", "limit"),
    [
        ("minilm-optimized", "", texts(), 1e-4),
        ("minilm-optimized-fp16", "", texts(), 2e-2),
        ("minilm-sentence", "onnx/model.onnx", texts(), 1e-4),
        ("lstm", "", [sample_inputs("lstm", 1, 100), sample_inputs("lstm", 3, 7)], 1e-4),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_float_models(served, name, file, requests, limit):
    peer = Peer(path := model_path(name) / file)
    with served(path) as infer:
        for inputs in requests:
            assert_close(infer(inputs), peer(inputs), limit)


@pytest.mark.parametrize("name", ["distilgpt2-optimum", "smollm2-fp32"])
def test_float_decoders(served, name):
    folder = model_path(name)
    decoding = Decoding(Peer(folder / "model.onnx"), prompt_for(folder), HEAD_SIZE)
    with served(folder / "model.onnx") as infer:
        for request, wanted in decoding.steps(4):
            assert_close(infer(request), wanted)


def test_statically_quantised_resnet50(served):
    path, inputs = model_path("resnet50-qdq"), sample_inputs("resnet50", 4)
    plain, optimised = (Peer(path, optimised)(inputs)["logits"] for optimised in (False, True))
    with served(path) as infer:
        assert relative_l2(infer(inputs)["logits"], plain) <= relative_l2(optimised, plain)


def spoken(sentence, folder):
    """Whisper's input features for the sentence in a synthetic voice."""
    from transformers import WhisperFeatureExtractor

    said = subprocess.run(["espeak-ng", "--stdout", sentence], capture_output=True, check=True)
    with wave.open(io.BytesIO(said.stdout)) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 2**15
        seconds = np.arange(len(samples)) / sound.getframerate()
    extract = WhisperFeatureExtractor.from_pretrained(folder)
    resampled = np.interp(np.arange(0, seconds[-1], 1 / extract.sampling_rate), seconds, samples)
    return dict(extract(resampled, sampling_rate=extract.sampling_rate, return_tensors="np"))


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs the program espeak-ng")
def test_whisper_transcribes_a_sentence(served):
    folder, sentence = model_path("whisper-tiny"), "The weather is very nice today."
    paths = folder / "encoder_model.onnx", folder / "decoder_model_merged.onnx"
    tokenizer, sound, peers = tokenizer_of(folder), spoken(sentence, folder), [*map(Peer, paths)]
    *prompt, end = (
        tokenizer.token_to_id(f"<|{name}|>")
        for name in ("startoftranscript", "en", "transcribe", "notimestamps", "endoftext")
    )

    def transcribe(encode, decode):
        answers, tokens = [encode(sound)], []
        hidden = answers[0]["last_hidden_state"]
        decoding = Decoding(peers[1], np.array([prompt]), HEAD_SIZE, encoder_hidden_states=hidden)
        while end not in tokens and len(tokens) < 30:
            answers.append(decode(decoding.request()))
            tokens.append(int(decoding.advance(answers[-1])[0]))
        return tokens, answers

    with served(paths[0]) as encode, served(paths[1]) as decode:
        tokens, answers = transcribe(encode, decode)
    wanted_tokens, wanted_answers = transcribe(*peers)
    assert tokens == wanted_tokens
    # The tiny model mishears the synthetic voice's first words.
    assert tokenizer.decode(tokens).endswith("is very nice today.")
    for found, wanted in zip(answers, wanted_answers, strict=True):
        assert_close(found, wanted)
