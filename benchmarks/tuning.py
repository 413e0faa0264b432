"""`gectl tune` on two real transformers, judged by ONNX Runtime on sentences that it never saw."""

import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.models import model_path
from benchmarks.models.sentences import SENTENCES
from benchmarks.setting import Setting
from gerund.format.recording import RecordingWriter
from gerund.wire.exchanges import Exchange
from tests.tuning.peer import error_under_onnxruntime

# The model, its tokenizer's repository, the type and the tolerance.
JOBS = (
    ("minilm", "Xenova/all-MiniLM-L6-v2", "int8", 0.08),
    ("t5-encoder", "google-t5/t5-small", "fp16", 0.01),
)
# With every second one of `SENTENCES`, these are the fresh inputs.
MORE_SENTENCES = (
    "How do I reset my password?",
    "Interest rates rose by a quarter of a point in March, the third increase this year.",
    "Thanks!",
    "The enzyme loses its shape above 60 degrees, and the reaction stops.",
    "cheap flights lisbon october",
    "He missed the penalty, but the crowd sang his name until the stadium lights went out.",
)


def tuning(_: Setting) -> Iterator[str]:
    yield (
        "| Model | Plain conversion | Kept | Weights converted | Size | Error | On fresh inputs "
        "| Seconds | CPU seconds |"
    )
    yield "|---" * 9 + "|"
    for job in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            yield _row(Path(folder), *job)


def _row(folder: Path, name: str, repository: str, target: str, tolerance: float) -> str:
    path, output = model_path(name), folder / "tuned.onnx"
    original = onnx.load(path)
    given = _requests(original, repository, SENTENCES[::2])
    fresh = _requests(original, repository, (*SENTENCES[1::2], *MORE_SENTENCES))
    writer = RecordingWriter(folder)
    for inputs in given:
        writer.add(Exchange(inputs, {}))
    options = ("--to", target, "--tolerance", tolerance, "--inputs", folder, "-o", output, "--json")
    command = [sys.executable, "-m", "gerund_client.cli", "tune", str(path), *map(str, options)]
    started, spent = time.perf_counter(), _cpu_seconds()
    result = json.loads(subprocess.check_output(command))
    seconds, spent = time.perf_counter() - started, _cpu_seconds() - spent
    cells = (
        f"{name} to {target}, within {tolerance:g}",
        f"{float(result['plain_error']):.3g}",
        f"{len(result['kept'])} of {len(result['kept']) + result['converted']}",
        f"{result['narrow_weights']:.1%}",
        f"{result['size'] / path.stat().st_size:.2f}",
        f"{result['error']:.3g}",
        f"{error_under_onnxruntime(onnx.load(output), original, fresh):.3g}",
        *(f"{seconds:.0f}", f"{spent:.0f}"),
    )
    return f"| {' | '.join(cells)} |"


def _requests(
    model: onnx.ModelProto, repository: str, sentences: Sequence[str]
) -> list[dict[str, np.ndarray]]:
    """Each sentence, each with the next, and all together."""
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    requests = []
    for text in (*sentences, *map(" ".join, itertools.pairwise(sentences)), " ".join(sentences)):
        ids = np.array([tokenizer.encode(text).ids])
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        requests.append({info.name: known[info.name] for info in model.graph.input})
    return requests


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
