"""Where each model comes from. Nothing is stored in the checkout."""

import os
from pathlib import Path

from huggingface_hub import hf_hub_download

DOWNLOADED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
# No kernel was tuned on the last two; they show whether the gains are general.
EXPORTED = ("resnet50", "distilgpt2", "distilgpt2-past", "dinov2-small", "whisper-tiny-encoder")
MODELS = (*DOWNLOADED, *EXPORTED)


def model_path(name: str) -> Path:
    """The model's ONNX file, fetched or exported first if need be. Exporting needs PyTorch."""
    if name in DOWNLOADED:
        return Path(hf_hub_download(*DOWNLOADED[name]))
    if name not in EXPORTED:
        raise ValueError(f"unknown model {name!r}: choose from {', '.join(MODELS)}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "gerund-models" / f"{name}.onnx"
    if not path.exists():
        from benchmarks.models.export import export

        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.part")
        export(name, unfinished)
        unfinished.replace(path)
    return path
