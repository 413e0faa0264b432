"""Where each model comes from. Nothing is stored in the checkout."""

import os
import tempfile
from pathlib import Path
from pkgutil import resolve_name

from huggingface_hub import hf_hub_download

DOWNLOADED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
FEW_BIT_MINILMS = tuple(
    f"minilm-{kind}" for kind in ("int4-block128", "int8-block32", "int4-exact", "int4-qdq")
)
# Each recipe is a function of this package that takes the name and the path to write. It is
# imported only when it is needed, since its tools are not in every environment.
FILES = {
    "resnet50": "export:export",
    "resnet18": "export:export",
    "distilgpt2": "export:export",
    "distilgpt2-past": "export:export",
    # No kernel was tuned on these two; they show whether the gains are general.
    "dinov2-small": "export:export",
    "whisper-tiny-encoder": "export:export",
    **dict.fromkeys(FEW_BIT_MINILMS, "few_bits:quantize"),
    # Its activations pass the range of float16.
    "t5-encoder": "export:export",
    "lstm": "export:export_lstm",
    **dict.fromkeys(("silero-vad", "basic-pitch"), "audio:unpack"),
    **dict.fromkeys(("deep-gru", "denoiser", "keyword-spotter"), "audio:export"),
    "minilm-optimized": "rewritten:optimize",
    "minilm-optimized-fp16": "rewritten:optimize",
    "resnet50-qdq": "rewritten:quantize",
    "resnet18-qdq": "rewritten:quantize",
    "resnet18-qoperator": "rewritten:quantize",
    "mobilenetv2": "mobilenet:build",
    "mobilenetv2-qdq": "rewritten:quantize",
    "efficientnet-lite0": "mobilenet:build",
    "efficientnet-lite0-qdq": "rewritten:quantize",
    "efficientnet-lite0-qoperator": "rewritten:quantize",
    **dict.fromkeys(("forest", "lightgbm", "xgboost", "extra-trees", "svc"), "classical:train"),
}
FOLDERS = {
    "smollm2-int4": "folders:build_smollm2",
    "smollm2-fp32": "folders:build_smollm2",
    "distilgpt2-optimum": "folders:export_with_optimum",
    "whisper-tiny": "folders:export_with_optimum",
    "minilm-sentence": "folders:fetch_sentence_transformer",
    "tiny-transformers": "folders:export_tiny_transformers",
}
MODELS = (*DOWNLOADED, *FILES, *FOLDERS)


def model_path(name: str) -> Path:
    """The model's ONNX file or its folder, fetched or made first if need be."""
    if name in DOWNLOADED:
        return Path(hf_hub_download(*DOWNLOADED[name]))
    if name not in MODELS:
        raise ValueError(f"unknown model {name!r}: choose from {', '.join(MODELS)}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gerund-models"
    path = cache / (name if name in FOLDERS else f"{name}.onnx")
    if not path.exists():
        recipe = resolve_name(f"{__package__}.{(FILES | FOLDERS)[name]}")
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".part", dir=cache) as unfinished:
            recipe(name, Path(unfinished, path.name))
            # Another process may have made it meanwhile.
            if not path.exists():
                Path(unfinished, path.name).replace(path)
    return path
