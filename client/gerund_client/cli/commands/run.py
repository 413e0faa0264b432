"""`gectl run`."""

import time
from collections.abc import Sequence
from pathlib import Path

import click

from gerund.runtime.api import LoadOptions
from gerund.wire.precision import BF16_UNAVAILABLE
from gerund_client.cli.app import App, command
from gerund_client.cli.debug.report_folder import read_start
from gerund_client.cli.inputs import InputSources, input_options
from gerund_client.cli.model_files import read_model
from gerund_client.cli.outputs import output_option, report_outputs, select_option
from gerund_client.cli.parameters import (
    FILE,
    cut_option,
    device_option,
    guard_option,
    optimisation_option,
    precision_option,
    strassen_option,
    tf32_option,
    threads_option,
)


@command
@click.argument("file", type=FILE)
@input_options
@output_option
@select_option
@device_option
@cut_option
@threads_option
@precision_option
@tf32_option
@strassen_option
@guard_option
@optimisation_option
def main(
    app: App,
    file: Path,
    sources: InputSources,
    output: Path | None,
    only: Sequence[str],
    device: str,
    cut: str | None,
    threads: int | None,
    precision: str,
    tf32: bool,
    strassen: bool,
    guard: bool,
    optimisation: int,
) -> None:
    """Run the .onnx or .gem FILE once in this process, without a daemon.

    Under mpiexec the ranks share the model, and rank 0 reads the inputs and answers.
    """
    compiled = read_model(app, file, optimisation)
    with app.working(f"Loading {file.name} on {device}") as doing:
        from gerund.runtime.loading import load_model, mpi_size

        if device == "cpu":
            device = ",".join(f"cpu:{rank}" for rank in range(mpi_size()))
        options = LoadOptions(
            device, threads, guard, cut=cut, tf32=tf32, strassen=strassen, precision=precision
        )
        with load_model(compiled, options) as model:
            if model.rank:
                model.follow()
                return
            if model.device.precision != precision:
                app.warn(BF16_UNAVAILABLE)
            inputs, start = sources.read(model.inputs), read_start(sources)
            initial = model.snapshot_variables()
            variables = start.variables(initial)
            doing(f"Running {file.name}")
            started = time.perf_counter()
            result = model.run(inputs, outputs=only or None, seed=start.seed, variables=variables)
            seconds = time.perf_counter() - started
            cause = None
            if result.tripped:
                from gerund.runtime.debug.diagnosis import explain

                doing("Finding what made NaN or Inf")
                cause = explain(model, inputs, result, start.variables(initial))
    tripped = [cause.op_name] if cause else []
    report_outputs(app, result.outputs, output, seconds, tripped=tripped)
    if cause:
        app.warn(cause.message)
