"""Serve a small chat model from a private daemon, and watch a layer while it answers."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from export_smollm2 import REPOSITORY, export
from rich.console import Console
from tokenizers import Tokenizer

from gerund_client import Client, GerundError

FOLDER = Path(__file__).parents[1] / "build" / "SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France, and what is it known for? Answer in one sentence."
LAYER = "/model/layers.15/Add"
SHADES = " ░▒▓█"
# RMSNorm as exporters spell it. In float16 its square overflows once an input passes 256.
RMS_NORM = """
    <ir_version: 10, opset_import: ["" : 21]>
    norm (float16[batch, 576] hidden) => (float16[batch, 576] normalised) <int64[1] last = {-1}> {
        ["norm/square"]  squares = Mul(hidden, hidden)
        ["norm/mean"]    mean = ReduceMean(squares, last)
        ["norm/root"]    root = Sqrt(mean)
        ["norm/divide"]  normalised = Div(hidden, root)
    }
"""

console = Console(markup=False, highlight=False, soft_wrap=True)


def main() -> None:
    if not FOLDER.exists():
        heading(f"Fetching {REPOSITORY} (270 MB, once) and writing it as ONNX")
        try:
            export(FOLDER)
        except OSError as error:
            sys.exit(f"demo: cannot prepare {REPOSITORY}: {error}")
    with tempfile.TemporaryDirectory(prefix="gerund-") as folder, daemon(Path(folder)) as client:
        heading("Loading it into a private daemon")
        started = time.perf_counter()
        with console.status("Compiling the graph and generating kernels for this processor"):
            client.load(FOLDER, name="chat")
        console.print(f"Ready in {time.perf_counter() - started:.1f} s")

        heading(f"Asking: {QUESTION}")
        first_hidden = chat_and_watch(client)

        heading("Catching a float16 overflow")
        catch_overflow(client, Path(folder), first_hidden)
    heading("Stopped the daemon")
    console.print(f"To serve this model yourself: gectl serve {FOLDER} --http 127.0.0.1:8000")


def heading(text: str) -> None:
    console.print(f"\n{text}", style="bold")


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


def chat_and_watch(client: Client) -> np.ndarray:
    """Print the layer's output for each token of the answer, and return the prompt's first."""
    names = token_names()
    console.print(f"Each line is {LAYER}, as the model reads a token of its own answer.")
    messages = [{"role": "user", "content": QUESTION}]
    with (
        client.subscribe("chat", ops=[LAYER], data="tensor", lossless=True) as layer,
        client.generate(
            "chat", messages=messages, temperature=0, max_tokens=60, stream=True
        ) as reply,
    ):
        tensors = (record for record in layer if record.kind == "tensor")
        prompt = next(tensors)
        for piece in reply:
            # The last token of an answer that was cut short is never read.
            for token in piece.tokens[: -1 if piece.finish_reason == "length" else None]:
                record = next(found for found in tensors if list(found.tokens) == [token])
                hidden = record.array[0, -1]
                console.print(
                    f"{record.position:4}  {names.decode(record.tokens)!r:15} "
                    f"{shaded(hidden[:40])}  norm {np.linalg.norm(hidden):5.1f}",
                    style="cyan",
                )
    result = reply.result
    rate = result.completion_tokens / result.compute_time
    console.print(f"\n{result.text}\n({rate:.0f} tokens a second, while watched)", soft_wrap=False)
    return prompt.array[0, :1]


def token_names() -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    # From its release 1.0, the library has a step between loading and use.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def shaded(values: np.ndarray) -> str:
    levels = np.abs(values) / np.abs(values).max() * (len(SHADES) - 1)
    return "".join(SHADES[level] for level in np.rint(levels).astype(int))


def catch_overflow(client: Client, folder: Path, hidden: np.ndarray) -> None:
    onnx.save(onnx.parser.parse_model(RMS_NORM), folder / "norm.onnx")
    # Fused, the norm would keep its square in float32. Unfused, it rounds as the file says.
    client.load(folder / "norm.onnx", optimisation=0)
    console.print(
        f"For the prompt's first token, that layer has an outlier of {np.abs(hidden).max():,.0f}. "
        "A float16 RMSNorm gets it."
    )

    with client.subscribe("norm", overflow=True) as stream:
        answer = client.infer("norm", {"hidden": hidden.astype(np.float16)})["normalised"]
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
