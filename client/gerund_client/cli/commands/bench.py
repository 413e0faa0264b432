"""`gectl bench`."""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import click
import numpy as np

from gerund.wire.models import Outputs
from gerund_client import Client
from gerund_client.cli.app import App, command
from gerund_client.cli.inputs import InputSources, input_options
from gerund_client.cli.load_generator import Timings, generate_load
from gerund_client.cli.outputs import select_option
from gerund_client.cli.parameters import SECONDS, FiniteRange, model_argument, timeout_option
from gerund_client.cli.served import input_specs
from gerund_client.cli.text import counted, duration_text, shape_text

_DEFAULT_SECONDS = 5
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@command
@model_argument
@input_options
@click.option(
    "-c",
    "--concurrency",
    type=click.IntRange(1, 1000),
    default=1,
    show_default=True,
    metavar="N",
    help="Clients, each with one request in flight.",
)
@click.option(
    "-d",
    "--duration",
    type=SECONDS,
    metavar="SECONDS",
    help=f"How long to measure.  [default: {_DEFAULT_SECONDS}]",
)
@click.option(
    "-n", "--requests", type=click.IntRange(min=1), metavar="N", help="Stop after N requests."
)
@click.option(
    "--warmup",
    type=FiniteRange(min=0),
    default=0.5,
    show_default=True,
    metavar="SECONDS",
    help="How long to run before measuring.",
)
@select_option
@timeout_option
def main(
    app: App,
    name: str,
    sources: InputSources,
    concurrency: int,
    duration: float | None,
    requests: int | None,
    warmup: float,
    only: Sequence[str],
    timeout: float | None,
) -> int:
    """Measure the throughput and latency of the loaded model NAME, as its clients see them.

    Without input files, the inputs are made up. A recording's requests are sent in turn. The
    status is 1 if any request failed.
    """
    with ExitStack() as stack, app.working(f"Warming up {name}") as doing:
        clients = [stack.enter_context(app.connect()) for _ in range(concurrency)]
        if not (sources.singles or sources.bundles):
            sources = replace(sources, random=True)
        traffic = list(sources.read_all(input_specs(clients[0], name, timeout)))
        turns = itertools.cycle(traffic)

        def send(client: Client) -> Outputs:
            return client.infer(name, next(turns), outputs=list(only) or None, timeout=timeout)

        senders = [partial(send, client) for client in clients]
        generate_load(senders, seconds=warmup, requests=math.inf, progress=lambda _: None)
        timings = generate_load(
            senders,
            seconds=duration or (math.inf if requests else _DEFAULT_SECONDS),
            requests=requests or math.inf,
            progress=lambda done: doing(f"Measuring {name}: {counted(done, 'request')}"),
        )
    shapes = {key: array.shape for key, array in traffic[0].items()}
    result = {"model": name, "concurrency": concurrency, "shapes": shapes, **_summarise(timings)}
    result["distinct_requests"] = len(traffic)
    app.data(result)
    _show(app, result)
    return 1 if timings.failures else 0


def _summarise(timings: Timings) -> dict[str, Any]:
    summary = {
        "seconds": timings.seconds,
        "requests": len(timings.samples),
        "failures": timings.failures_by_code,
        "throughput": len(timings.samples) / timings.seconds,
    }
    if not timings.samples:
        return summary
    *times, batch_sizes = np.array(timings.samples).T
    spreads = {
        key: {label: np.percentile(values, rank) for label, rank in _PERCENTILES.items()}
        for key, values in zip(("latency", "queue", "compute"), times, strict=True)
    }
    return {**summary, **spreads, "mean_batch_size": batch_sizes.mean()}


def _show(app: App, result: dict[str, Any]) -> None:
    batch = result.get("mean_batch_size", 1)
    inputs = ", ".join(f"{name} {shape_text(shape)}" for name, shape in result["shapes"].items())
    if result["distinct_requests"] > 1:
        inputs = f"{result['distinct_requests']:,} recorded requests in turn, the first {inputs}"
    app.facts(
        {
            "Inputs": inputs or None,
            "Requests": f"{result['requests']:,} in {duration_text(result['seconds'])}, "
            f"from {counted(result['concurrency'], 'client')}",
            "Failed": ", ".join(f"{n:,} {code}" for code, n in result["failures"].items()) or None,
            "Throughput": f"{result['throughput']:,.1f} requests/s",
            "Batches": f"{batch:.1f} requests on average" if batch > 1 else None,
        }
    )
    if result["requests"]:
        app.say()
        app.table(
            ["TIME", *(f">{label.upper()}" for label in _PERCENTILES)],
            ([k, *map(duration_text, result[k].values())] for k in ("latency", "queue", "compute")),
        )
