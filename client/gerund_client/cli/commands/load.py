"""`gectl load`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from gerund.errors import Code, GerundError
from gerund_client import Client, ModelOptions
from gerund_client.cli.app import ANSWER_SECONDS, App, command
from gerund_client.cli.parameters import (
    FILE,
    SECONDS,
    FiniteRange,
    Shapes,
    ShapesType,
    complete_model,
    cut_option,
    device_option,
    guard_option,
    optimisation_option,
    tf32_option,
    threads_option,
)
from gerund_client.cli.text import bytes_text, duration_text

_DEFAULTS = ModelOptions()
_STARTUP_SECONDS = 3


@command
@click.argument("file", type=FILE, required=False)
@click.option("--name", metavar="NAME", help="The model's name.  [default: the file's]")
@click.option(
    "--stored",
    metavar="NAME",
    shell_complete=complete_model,
    help="In place of FILE: start a model that the daemon has, as it was stored.",
)
@device_option
@cut_option
@threads_option
@tf32_option
@optimisation_option
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    type=ShapesType(),
    help="Input shapes to plan at load, for an ONNX file. Can be repeated.",
)
@click.option(
    "--max-batch",
    type=click.IntRange(min=1),
    default=_DEFAULTS.max_batch,
    metavar="N",
    help="Run queued requests of equal shape as one, up to N rows.",
)
@click.option(
    "--max-batch-delay",
    type=FiniteRange(0, 60),
    default=_DEFAULTS.max_batch_delay,
    show_default=True,
    metavar="SECONDS",
    help="How long a request waits for others to join it.",
)
@click.option(
    "--run-limit", type=SECONDS, metavar="SECONDS", help="Restart a worker whose run takes longer."
)
@guard_option
@click.option("--reject-non-finite", is_flag=True, help="Make NaN or Inf in an output an error.")
@click.option(
    "--save-inputs/--no-save-inputs",
    default=_DEFAULTS.save_inputs,
    help="Keep a request's inputs in its overflow report.  [default: on]",
)
def main(
    app: App,
    file: Path | None,
    name: str | None,
    stored: str | None,
    optimisation: int,
    shapes: Sequence[Shapes],
    **options: Any,
) -> None:
    """Load the .onnx or .gem FILE into the daemon, and return when it can serve.

    Under the name of a loaded model, it replaces that model with no failed request.
    """
    if stored is not None:
        _refuse_other_parameters()
    elif file is None:
        raise click.UsageError("name a FILE to load, or a model with --stored")
    started = time.perf_counter()
    with app.working(f"Loading {stored or file}") as doing, _when_up(app) as client:

        def progress(stage: str, done: int, total: int) -> None:
            if stage == "upload":
                doing(f"Uploading {file}: {bytes_text(done)} of {bytes_text(total)}")
            else:
                doing(f"Compiling {file}" if stage == "compile" else f"Starting {name or file}")

        if file is None:
            model = client.load_stored(stored or "")
        else:
            model = client.load(
                file, name, progress=progress, optimisation=optimisation, shapes=shapes, **options
            )
    took = duration_text(time.perf_counter() - started)
    app.data(model.to_wire())
    app.say(f"Loaded {model.name} on {model.options.device} in {took}")


def _when_up(app: App) -> Client:
    """A client, allowing for a daemon that was started just before: `gerundd & gectl load`."""
    deadline = time.monotonic() + _STARTUP_SECONDS
    while True:
        # A new one each time, because which socket is the default depends on which exists.
        client = app.connect()
        try:
            client.list(timeout=ANSWER_SECONDS)
        except GerundError as error:
            client.close()
            if error.code != Code.UNAVAILABLE or time.monotonic() > deadline:
                raise
            time.sleep(0.05)
        else:
            return client


def _refuse_other_parameters() -> None:
    ctx = click.get_current_context()
    given = click.core.ParameterSource.COMMANDLINE
    if any(ctx.get_parameter_source(key) is given for key in ctx.params if key != "stored"):
        raise click.UsageError("--stored takes neither a FILE nor options: they are stored too")
