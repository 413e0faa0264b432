"""Arguments and options that several commands share."""

import contextlib
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from gerund.errors import GerundError
from gerund.wire.precision import PRECISIONS
from gerund_client.cli.app import App

Shapes = dict[str, tuple[int, ...]]

# A missing file is a failure, not wrong usage, so the code that opens it reports that.
FILE = click.Path(path_type=Path, readable=False)


class ShapesType(click.ParamType[Shapes]):
    name = "NAME=1x128,..."

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: Any) -> Shapes:
        item = r"\s*([^=]+)=((?:\d{1,18}(?:[xX×]\d{1,18})*)?)\s*(?:,|\Z)"
        if not re.fullmatch(f"(?:{item})+", value):
            self.fail(f"{value!r} is not of the form NAME=1x128,OTHER=1x128", param, ctx)
        return {
            name: tuple(map(int, re.findall(r"\d+", sizes)))
            for name, sizes in re.findall(item, value)
        }


class FiniteRange(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: Any) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number", param, ctx)
        return number


SECONDS = FiniteRange(min=0, min_open=True)


def merged(sets: Iterable[Shapes]) -> Shapes:
    return {name: shape for shapes in sets for name, shape in shapes.items()}


def complete_model(ctx: click.Context, _: click.Parameter, start: str) -> list[CompletionItem]:
    """The daemon's model names; none if it does not answer."""
    with contextlib.suppress(GerundError), ctx.ensure_object(App).connect() as client:
        return [
            CompletionItem(model.name, help=model.state)
            for model in client.list(timeout=1)
            if model.name.startswith(start)
        ]
    return []


def complete_model_or_file(
    ctx: click.Context, parameter: click.Parameter, start: str
) -> list[CompletionItem]:
    # The shells' scripts cannot mix names with files.
    return complete_model(ctx, parameter, start) or [CompletionItem(start, type="file")]


model_argument = click.argument("name", shell_complete=complete_model)
optimisation_option = click.option(
    "-O",
    "optimisation",
    type=click.IntRange(0, 1),
    default=1,
    metavar="0|1",
    help="-O0 compiles an ONNX model with no passes and no fusion.",
)
device_option = click.option(
    "--device",
    default="cpu",
    show_default=True,
    metavar="DEVICE[,...]",
    shell_complete=lambda _ctx, _parameter, start: [
        name for name in ("cpu", "emulator", "cuda") if name.startswith(start)
    ],
    help="cpu, emulator or cuda, or several of a kind: cpu:0,cpu:1.",
)
cut_option = click.option(
    "--cut",
    type=click.Choice(["batch", "height", "weights"]),
    help="How to spread the model over several devices.  [default: by an estimate]",
)
tf32_option = click.option(
    "--tf32", is_flag=True, help="On cuda, multiply float32 as TF32: faster, with 10 fraction bits."
)
precision_option = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default="fp32",
    show_default=True,
    help="bf16 multiplies in bfloat16 with float32 sums, on a CPU that has the instructions.",
)
strassen_option = click.option(
    "--strassen/--no-strassen",
    default=True,
    help="Let a token's last bits depend on its neighbour, for speed.  [default: on]",
)
threads_option = click.option(
    "--threads",
    type=click.IntRange(min=1),
    metavar="N",
    help="Compute threads.  [default: every usable CPU]",
)
guard_option = click.option(
    "--guard/--no-guard", default=True, help="Watch for NaN and Inf.  [default: on]"
)
timeout_option = click.option(
    "--timeout", type=SECONDS, metavar="SECONDS", help="Give up on a request after this long."
)


onnx_option = click.option(
    "--onnx",
    "onnx_file",
    metavar="FILE",
    help="Which of a folder's ONNX files to take.  [default: model.onnx, or the only one]",
)
