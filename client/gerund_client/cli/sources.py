"""Putting a SOURCE into a daemon, as `load` and `serve` both do."""

import time
from pathlib import Path
from typing import Any

import click

from gerund.wire.precision import BF16_UNAVAILABLE
from gerund_client import Client, ModelInfo, ModelOptions
from gerund_client.cli.app import App, Callback
from gerund_client.cli.parameters import (
    SECONDS,
    FiniteRange,
    ShapesType,
    cut_option,
    device_option,
    guard_option,
    onnx_option,
    optimisation_option,
    precision_option,
    strassen_option,
    tf32_option,
    threads_option,
)
from gerund_client.cli.text import bytes_text, counted, duration_text

_DEFAULTS = ModelOptions()
_OPTIONS = (
    onnx_option,
    device_option,
    cut_option,
    threads_option,
    precision_option,
    tf32_option,
    strassen_option,
    optimisation_option,
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        type=ShapesType(),
        help="Input shapes to plan at load, for an ONNX file. Can be repeated.",
    ),
    click.option(
        "--max-batch",
        type=click.IntRange(min=1),
        default=_DEFAULTS.max_batch,
        metavar="N",
        help="Run queued requests of equal shape as one, up to N rows.",
    ),
    click.option(
        "--max-batch-delay",
        type=FiniteRange(0, 60),
        default=_DEFAULTS.max_batch_delay,
        show_default=True,
        metavar="SECONDS",
        help="How long a request waits for others to join it.",
    ),
    click.option(
        "--run-limit",
        type=SECONDS,
        metavar="SECONDS",
        help="Restart a worker whose run takes longer.",
    ),
    guard_option,
    click.option(
        "--reject-non-finite", is_flag=True, help="Make NaN or Inf in an output an error."
    ),
    click.option(
        "--save-inputs/--no-save-inputs",
        default=_DEFAULTS.save_inputs,
        help="Keep a request's inputs in its overflow report.  [default: on]",
    ),
)


def load_options(callback: Callback) -> Callback:
    """Add the options that `load_source` takes."""
    for option in reversed(_OPTIONS):
        callback = option(callback)
    return callback


def load_source(
    app: App, client: Client, source: Path, name: str | None, options: dict[str, Any]
) -> ModelInfo:
    started = time.perf_counter()
    with app.working(f"Loading {source}") as doing:

        def progress(stage: str, done: int, total: int) -> None:
            if stage == "fetch":
                doing(fetching_text(source, done, total))
            elif stage == "upload":
                doing(f"Uploading {source}: {bytes_text(done)} of {bytes_text(total)}")
            elif stage == "verify":
                doing(f"Verifying {source}: {done:,} of {total:,} requests")
            else:
                doing(f"Compiling {source}" if stage == "compile" else f"Starting {name or source}")

        model = client.load(source, name, progress=progress, **options)
    report_loaded(app, model, time.perf_counter() - started)
    return model


def fetching_text(source: Path, done: int, total: int) -> str:
    return f"Fetching {source}: {bytes_text(done)}" + f" of {bytes_text(total)}" * bool(total)


def report_loaded(app: App, model: ModelInfo, seconds: float) -> None:
    app.data(model.to_wire())
    if model.verified:
        requests = counted(model.verified["requests"], "recorded request")
        app.say(f"Verified on {requests}; the largest error is {model.verified['error']:.3g}")
    app.say(f"Loaded {model.name} on {model.options.device} in {duration_text(seconds)}")
    if model.options.precision == "bf16" and model.precision == "fp32":
        app.warn(BF16_UNAVAILABLE)
    for place, operators in model.slow_operators.items():
        verb = "runs" if len(operators) == 1 else "run"
        app.warn(f"{', '.join(operators)} {verb} in {place}, which is slower than a native kernel")
