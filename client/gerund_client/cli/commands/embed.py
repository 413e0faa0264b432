"""`gectl embed`."""

import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from gerund.errors import Code, GerundError
from gerund_client.cli.app import App, command
from gerund_client.cli.outputs import output_option, save_outputs
from gerund_client.cli.parameters import model_argument, timeout_option
from gerund_client.cli.served import time_left
from gerund_client.cli.text import counted, duration_text

# Few enough that even the longest texts stay within a request's limit on tokens.
_TEXTS_PER_REQUEST = 32
_SHOWN_NUMBERS, _SHOWN_CHARACTERS = 4, 40


@command
@model_argument
@click.argument("texts", metavar="TEXT...", nargs=-1)
@output_option
@click.option(
    "--truncate/--no-truncate",
    default=True,
    help="Cut a text that is past the model's limit, or refuse it.  [default: cut]",
)
@timeout_option
def main(
    app: App,
    name: str,
    texts: Sequence[str],
    output: Path | None,
    truncate: bool,
    timeout: float | None,
) -> None:
    """Embed each TEXT with the loaded model NAME.

    With no TEXT, or with -, each line of standard input that is not blank is one.
    """
    if not texts and sys.stdin.isatty():
        raise click.UsageError("give a TEXT, or pipe in one on each line")
    if list(texts) in ([], ["-"]):
        texts = _piped_lines()
    parts, started = [], time.perf_counter()
    with app.connect() as client, app.working(f"Embedding with {name}") as doing:
        for first in range(0, len(texts), _TEXTS_PER_REQUEST):
            doing(f"Embedding with {name}: {first:,} of {len(texts):,}")
            left = time_left(timeout, time.perf_counter() - started)
            some = texts[first : first + _TEXTS_PER_REQUEST]
            try:
                parts.append(client.embed(name, some, truncate=truncate, timeout=left))
            except GerundError as error:
                place = f"counting from text {first}: " if first else ""
                raise GerundError(error.code, place + error.message) from None
    seconds = time.perf_counter() - started
    vectors = np.concatenate([part.vectors for part in parts])
    tokens = [count for part in parts for count in part.tokens]
    cut = [n * _TEXTS_PER_REQUEST + i for n, part in enumerate(parts) for i in part.truncated]
    facts = {"tokens": tokens, "truncated": cut, "seconds": seconds, "path": output}
    if output:
        save_outputs(output, {"embeddings": vectors})
        app.data(facts)
    else:
        app.data(facts | {"embeddings": vectors})
        app.table(
            ["TEXT", ">TOKENS", "EMBEDDING"],
            zip(map(_start_of, texts), tokens, map(_first_numbers, vectors), strict=True),
        )
    where = f"saved to {output}" if output else "--json or -o gives them all"
    app.say(
        f"Embedded {counted(len(texts), 'text')} in {duration_text(seconds)}, "
        f"as {vectors.shape[1]} numbers each; {where}"
    )
    if cut:
        limit = f"the model's limit of {tokens[cut[0]]} tokens"
        app.warn(f"cut {counted(len(cut), 'text')} at {limit}, first {_start_of(texts[cut[0]])!r}")
    if tripped := [place for part in parts for place in part.tripped]:
        app.warn(f"NaN or Inf appeared at {tripped[0]!r}; see `gectl overflow {name}`")


def _piped_lines() -> list[str]:
    try:
        content = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise GerundError(Code.INVALID_ARGUMENT, f"standard input is not UTF-8: {error}") from None
    if not (lines := [line for line in re.split("[\r\n]", content) if line.strip()]):
        raise GerundError(Code.INVALID_ARGUMENT, "standard input has no text")
    return lines


def _start_of(text: str) -> str:
    return text[:_SHOWN_CHARACTERS] + "..." * (len(text) > _SHOWN_CHARACTERS)


def _first_numbers(vector: np.ndarray) -> str:
    shown = " ".join(f"{number:+.4f}" for number in vector[:_SHOWN_NUMBERS])
    return shown + " ..." * (len(vector) > _SHOWN_NUMBERS)
