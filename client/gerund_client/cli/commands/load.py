"""`gectl load`."""

import time
from pathlib import Path
from typing import Any

import click

from gerund.errors import Code, GerundError
from gerund_client import Client
from gerund_client.cli.app import ANSWER_SECONDS, App, command
from gerund_client.cli.parameters import (
    FILE,
    FiniteRange,
    complete_model,
)
from gerund_client.cli.sources import load_options, load_source, report_loaded
from gerund_client.loading import VERIFY_TOLERANCE

_STARTUP_SECONDS = 3


@command
@click.argument("file", metavar="[SOURCE]", type=FILE, required=False)
@click.option("--name", metavar="NAME", help="The model's name.  [default: the source's]")
@click.option(
    "--stored",
    metavar="NAME",
    shell_complete=complete_model,
    help="In place of SOURCE: start a model that the daemon has, as it was stored.",
)
@click.option(
    "--verify",
    type=FILE,
    metavar="DIR",
    help="First replay this recording, and keep the old model if the answers differ.",
)
@click.option(
    "--tolerance",
    type=FiniteRange(min=0, min_open=True),
    default=VERIFY_TOLERANCE,
    show_default=True,
    metavar="L2",
    help="The relative L2 error that --verify allows in an output.",
)
@load_options
def main(app: App, file: Path | None, name: str | None, stored: str | None, **options: Any) -> None:
    """Load SOURCE into the daemon, and return when it can serve.

    SOURCE is an .onnx or .gem file, a model's folder, or hf:OWNER/NAME from the Hugging Face Hub.
    Under the name of a loaded model, it replaces that model with no failed request.
    """
    if stored is not None:
        _refuse_other_parameters()
    elif file is None:
        raise click.UsageError("name a SOURCE to load, or a model with --stored")
    elif options["verify"] is None and options["tolerance"] != VERIFY_TOLERANCE:
        raise click.UsageError("--tolerance needs --verify")
    with _when_up(app) as client:
        if file is not None:
            load_source(app, client, file, name, options)
            return
        started = time.perf_counter()
        with app.working(f"Loading {stored}"):
            model = client.load_stored(stored or "")
        report_loaded(app, model, time.perf_counter() - started)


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
        raise click.UsageError("--stored takes neither a SOURCE nor options: they are stored too")
