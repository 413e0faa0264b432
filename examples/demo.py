"""Serve MiniLM from a private daemon, watch it work, and catch a float16 overflow."""

import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from rich.console import Console
from tokenizers import Tokenizer

from gerund_client import Client, GerundError

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUESTION = "Why does my model return NaN?"
SENTENCES = (
    "The bakery opens at seven on weekdays.",
    "A neural network's outputs became not-a-number after a float overflowed.",
    "Our train to the coast was an hour late.",
    "Half precision cannot hold values above 65504.",
)
# RMSNorm as exporters spell it. In float16 its square overflows once an input passes 256.
RMS_NORM = """
    <ir_version: 10, opset_import: ["" : 21]>
    norm (float16[batch, 384] hidden) => (float16[batch, 384] normalised) <int64[1] last = {-1}> {
        ["norm/square"]  squares = Mul(hidden, hidden)
        ["norm/mean"]    mean = ReduceMean(squares, last)
        ["norm/root"]    root = Sqrt(mean)
        ["norm/divide"]  normalised = Div(hidden, root)
    }
"""

console = Console(markup=False, highlight=False, soft_wrap=True)


def main() -> None:
    heading("Fetching all-MiniLM-L6-v2 (90 MB, once)")
    model, tokenizer = fetch()
    with tempfile.TemporaryDirectory(prefix="gerund-") as folder, daemon(Path(folder)) as client:
        heading("Loading it into a private daemon")
        started = time.perf_counter()
        with console.status("Compiling the graph and generating kernels for this processor"):
            client.load(model, name="minilm")
        console.print(f"Ready in {time.perf_counter() - started:.1f} s")

        heading("Embedding sentences, while a subscriber watches the attention weights")
        texts = (QUESTION, *SENTENCES)
        with watching(client, "minilm", requests=len(texts)):
            question, *others = (embed(client, tokenizer, text) for text in texts)

        heading(f"Nearest in meaning to: {QUESTION}")
        for score, text in sorted(zip(others @ question, SENTENCES, strict=True), reverse=True):
            console.print(f"{score:6.2f}  {text}")

        heading("Catching a float16 overflow")
        catch_overflow(client, Path(folder), question)
    heading("Stopped the daemon")
    console.print("On your own model: gerundd, then gectl load, dump and overflow (docs/cli.md).")


def heading(text: str) -> None:
    console.print(f"\n{text}", style="bold")


def fetch() -> tuple[str, Tokenizer]:
    try:
        model, vocabulary = (
            hf_hub_download(REPOSITORY, name) for name in ("onnx/model.onnx", "tokenizer.json")
        )
    except OSError as error:
        sys.exit(f"demo: cannot fetch {REPOSITORY} from huggingface.co: {error}")
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.no_padding()
    return model, tokenizer


@contextmanager
def daemon(folder: Path) -> Iterator[Client]:
    socket, settings = folder / "gerund.sock", folder / "gerund.toml"
    settings.write_text('log.level = "error"')
    flags = ["--socket", socket, "--state-dir", folder / "state", "--config", settings]
    with subprocess.Popen([sys.executable, "-m", "gerund_daemon", *flags]) as process:
        try:
            with Client(socket) as client:
                while not answers(client):
                    if process.poll() is not None:
                        sys.exit("demo: the daemon did not start")
                    time.sleep(0.05)
                yield client
        finally:
            process.terminate()


def answers(client: Client) -> bool:
    try:
        client.status()
    except GerundError:
        return False
    return True


def embed(client: Client, tokenizer: Tokenizer, text: str) -> np.ndarray:
    tokens = tokenizer.encode(text)
    inputs = {
        "input_ids": [tokens.ids],
        "attention_mask": [tokens.attention_mask],
        "token_type_ids": [tokens.type_ids],
    }
    pooled = client.infer("minilm", inputs)["last_hidden_state"][0].mean(axis=0)
    return pooled / np.linalg.norm(pooled)


@contextmanager
def watching(client: Client, model: str, *, requests: int) -> Iterator[None]:
    """Print statistics of the first and last layers' Softmax as the requests run."""

    def show() -> None:
        finished = 0
        while finished < requests and (record := stream.get(timeout=30)):
            finished += record.kind == "step_end"
            if record.kind == "tensor":
                console.print(
                    f"step {record.step}  {record.op_name}  {list(record.shape)!s:15}  "
                    f"max {record.stats.max:.3f}",
                    style="cyan",
                )

    with client.subscribe(model, ops=["*layer.0/*Softmax", "*layer.5/*Softmax"]) as stream:
        subscriber = threading.Thread(target=show, daemon=True)
        subscriber.start()
        yield
        subscriber.join()


def catch_overflow(client: Client, folder: Path, embedding: np.ndarray) -> None:
    onnx.save(onnx.parser.parse_model(RMS_NORM), folder / "norm.onnx")
    # Fused, the norm would keep its square in float32. Unfused, it rounds as the file says.
    client.load(folder / "norm.onnx", optimisation=0)
    hidden = embedding[None].astype(np.float16)
    hidden[0, 7] = 300
    console.print("A float16 RMSNorm gets one outlier of 300, as large language models produce.")

    with client.subscribe("norm", overflow=True) as stream:
        answer = client.infer("norm", {"hidden": hidden})["normalised"]
        report = stream.get(timeout=30)
    console.print(
        f"The answer has {np.count_nonzero(~np.isfinite(answer))} NaN or Inf, yet it is wrong: "
        f"{np.count_nonzero(answer == 0)} of its {answer.size} values are zero."
    )
    if report is None:
        sys.exit("demo: the overflow was not reported")
    console.print(report.message, style="bold red")
    for role, record in ("input", report.inputs[0]), ("output", report):
        console.print(
            f"  {role:6}  {record.tensor_name:7}  largest finite value {record.stats.max:<7.3g}  "
            f"{record.stats.inf_count} Inf"
        )


if __name__ == "__main__":
    try:
        main()
    except GerundError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
