"""Models that come as folders, with their tokenizers and settings, from their makers' tools."""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import constants, snapshot_download

_ROOT = Path(__file__).parents[2]
# optimum-onnx needs an older transformers, so the Makefile gives it an environment beside this one.
_OPTIMUM = Path(sys.prefix).parent / "optimum" / "bin"
_OPTIMUM_EXPORTS = {
    "distilgpt2-optimum": ("distilbert/distilgpt2", "text-generation-with-past"),
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}


def _run(*command: str | Path) -> None:
    """The tools log every request and warning, which only matter if they fail."""
    if not Path(command[0]).exists():
        raise RuntimeError(f"{command[0]} is missing; `make test-models` installs it")
    done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def build_smollm2(name: str, folder: Path) -> None:
    _run(
        *(sys.executable, "-m", "onnxruntime_genai.models.builder"),
        *("-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", folder, "-c", constants.HF_HUB_CACHE),
        *("-p", name.removeprefix("smollm2-"), "-e", "cpu", "--extra_options", "hf_token=false"),
    )


def export_with_optimum(name: str, folder: Path) -> None:
    source, task = _OPTIMUM_EXPORTS[name]
    _run(_OPTIMUM / "optimum-cli", "export", "onnx", "--model", source, "--task", task, folder)


def export_tiny_transformers(name: str, folder: Path) -> None:
    _run(_OPTIMUM / "python", "-m", "benchmarks.models.tiny_transformers", folder)


def fetch_sentence_transformer(name: str, folder: Path) -> None:
    """The publisher's settings and tokenizer, beside the ONNX file of the same weights."""
    for source, patterns in (
        ("sentence-transformers/all-MiniLM-L6-v2", ["*.json", "vocab.txt"]),
        ("Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx"]),
    ):
        snapshot_download(source, allow_patterns=patterns, local_dir=folder)
