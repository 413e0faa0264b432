"""`gectl infer`."""

import time
from collections.abc import Sequence
from pathlib import Path

import click

from gerund_client.cli.app import App, command
from gerund_client.cli.inputs import InputSources, input_options
from gerund_client.cli.outputs import output_option, report_outputs, select_option
from gerund_client.cli.parameters import model_argument, timeout_option
from gerund_client.cli.served import input_specs, time_left


@command
@model_argument
@input_options
@output_option
@select_option
@timeout_option
@click.option("--request-id", metavar="ID", help="Names the request in logs, dumps and reports.")
def main(
    app: App,
    name: str,
    sources: InputSources,
    output: Path | None,
    only: Sequence[str],
    timeout: float | None,
    request_id: str | None,
) -> None:
    """Run the loaded model NAME once, and show or save its outputs."""
    with app.connect() as client, app.working(f"Running {name}"):
        started = time.perf_counter()
        specs = input_specs(client, name, timeout)
        timeout = time_left(timeout, time.perf_counter() - started)
        inputs = sources.read(specs)
        started = time.perf_counter()
        outputs = client.infer(
            name, inputs, outputs=list(only) or None, timeout=timeout, request_id=request_id
        )
        seconds = time.perf_counter() - started
    report_outputs(
        app, outputs, output, seconds, request_id=outputs.request_id, tripped=outputs.tripped
    )
    if outputs.tripped:
        app.warn(f"NaN or Inf appeared at {outputs.tripped[0]!r}; see `gectl overflow {name}`")
