"""Ten architectures through optimum at each of its CPU levels, against ONNX Runtime."""

import numpy as np
import pytest

from benchmarks.models import model_path
from benchmarks.models.tiny_transformers import ARCHITECTURES, HEAD_SIZE, LEVELS, VOCABULARY
from tests.models.peer import Decoding, Peer, assert_close
from tests.runtime.support import floats

pytestmark = pytest.mark.models


def tokens(batch, length):
    return np.random.default_rng([batch, length]).integers(3, VOCABULARY, (batch, length))


def offered(batch, length):
    """Inputs for any encoder. The last row of a batch is padded."""
    ids = tokens(batch, length)
    mask = np.ones_like(ids)
    mask[1:][-1:, length // 2 :] = 0
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": ids % 2,
        "pixel_values": floats(batch, 3, 32, 32),
        "input_features": floats(batch, 80, 3000),
    }


def check_encoder(served, path):
    """Returns each request with its result."""
    peer, runs = Peer(path), []
    with served(path) as infer:
        for inputs in (offered(1, 1), offered(3, 11)):
            wanted = peer(peer.taken(inputs))
            assert_close(infer(peer.taken(inputs)), wanted)
            runs.append((inputs, wanted))
    return runs


def check_decoder(served, path, starts):
    peer = Peer(path)
    with served(path) as infer:
        for start in starts:
            for request, wanted in Decoding(peer, head_size=HEAD_SIZE, **start).steps(3):
                assert_close(infer(request), wanted)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_export_agrees_with_onnxruntime(served, architecture, level):
    folder = model_path("tiny-transformers") / architecture / level
    task, _ = ARCHITECTURES[architecture]
    if not task.endswith("-with-past"):
        check_encoder(served, folder / "model.onnx")
    elif task.startswith("text-generation"):
        left_padded = offered(3, 7)["attention_mask"][:, ::-1]
        starts = {"prompt": tokens(1, 1)}, {"prompt": tokens(3, 7), "mask": left_padded}
        check_decoder(served, folder / "model.onnx", starts)
    else:
        starts = [
            {
                "prompt": tokens(len(encoded["last_hidden_state"]), length),
                "encoder_hidden_states": encoded["last_hidden_state"],
                "encoder_attention_mask": inputs["attention_mask"],
            }
            for length, (inputs, encoded) in zip(
                (1, 4), check_encoder(served, folder / "encoder_model.onnx"), strict=True
            )
        ]
        check_decoder(served, folder / "decoder_model_merged.onnx", starts)
