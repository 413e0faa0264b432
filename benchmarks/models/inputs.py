"""Seeded inputs for each model."""

import numpy as np

# DistilGPT2's outputs that become its next call's inputs.
PAST_NAMES = {
    f"present.{layer}.{part}": f"past.{layer}.{part}"
    for layer in range(6)
    for part in ("key", "value")
}
_AUDIO_SHAPES = {
    "silero-vad": {"input": (1, 576), "state": (2, 1, 128)},
    "basic-pitch": {"serving_default_input_2:0": (1, 43844, 1)},
    "denoiser": {"magnitudes": (1, 1, 257), "state": (2, 2, 1, 128)},
    "keyword-spotter": {"waveform": (1, 16000)},
}


def sample_inputs(
    name: str, batch: int = 1, length: int = 128, past: int = 0, seed: int = 0
) -> dict[str, np.ndarray]:
    """`length` counts tokens or phonemes, and `past` the tokens in a decoder's cache."""
    rng = np.random.default_rng(seed)
    if name == "lstm":
        return {"features": rng.standard_normal((batch, length, 128), np.float32)}
    if name == "deep-gru":
        return {"features": rng.standard_normal((batch, length, 80), np.float32)}
    if name in _AUDIO_SHAPES:
        shapes = _AUDIO_SHAPES[name].items()
        sound = {key: rng.standard_normal(shape, np.float32) / 4 for key, shape in shapes}
        return sound | {"sr": np.array(16000)} if name == "silero-vad" else sound
    if name.startswith(("resnet", "mobilenet", "efficientnet", "dinov2")):
        return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    if name == "whisper-tiny-encoder":
        return {"input_features": rng.standard_normal((batch, 80, 3000), np.float32) / 2}
    if name == "piper":
        return {
            "input": rng.integers(3, 130, (batch, length)),
            "input_lengths": np.full(batch, length),
            # Noise, length and duration noise: with no noise, engines can be compared.
            "scales": np.array([0, 1, 0], np.float32),
        }
    ids = rng.integers(1000, 30000, (batch, length))
    if name.startswith("minilm"):
        return {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
    if name in ("distilgpt2", "t5-encoder"):
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return {
        "input_ids": ids,
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
        **{
            key: rng.standard_normal((batch, 12, past, 64), np.float32)
            for key in PAST_NAMES.values()
        },
    }
