"""Builds llama.cpp for this CPU, and SmolLM2 in its Q4_0 format. Packaged builds may lack AVX."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.models.llama_source import llama_source

_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=ON",
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "APP")),
)
_QUANTISE = """
import llama_cpp
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
raise SystemExit(llama_cpp.llama_model_quantize(b"f16.gguf", b"q4_0.gguf", settings))
"""


def llama_folder() -> Path:
    """It holds the package `llama_cpp` and `q4_0.gguf`. The first call takes minutes.

    Raises OSError or CalledProcessError without CMake, a compiler or the network.
    """
    folder = llama_source().parents[1]
    if not (folder / "llama_cpp" / "lib").exists():
        print("Building llama.cpp, once", file=sys.stderr)
        _build(folder)
    if not (folder / "q4_0.gguf").exists():
        _convert(folder)
    return folder


def _build(folder: Path) -> None:
    pip, source = (sys.executable, "-m", "pip"), llama_source()
    with tempfile.TemporaryDirectory() as scratch:
        # For its Python package and its converter.
        _run(*pip, "install", "--upgrade", "--target", folder, "diskcache", "sentencepiece")
        _run("cmake", "-S", source, "-B", build := Path(scratch, "build"), *_OPTIONS)
        _run("cmake", "--build", build, "--target", "llama", f"-j{len(os.sched_getaffinity(0))}")
        shutil.copytree(build / "bin", folder / "llama_cpp" / "lib", symlinks=True)


def _convert(folder: Path) -> None:
    weights = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    converter = llama_source() / "convert_hf_to_gguf.py"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        place = {"cwd": scratch, "env": os.environ | {"PYTHONPATH": str(folder)}}
        _run(sys.executable, converter, weights, "--outtype=f16", "--outfile=f16.gguf", **place)
        _run(sys.executable, "-c", _QUANTISE, **place)
        Path(scratch, "q4_0.gguf").replace(folder / "q4_0.gguf")


def _run(*command: str | Path, **place: object) -> None:
    subprocess.run(command, check=True, capture_output=True, text=True, **place)
