"""`gectl profile`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import click

from gerund.errors import Code, GerundError
from gerund.wire.records import Record
from gerund_client import Client
from gerund_client.cli.app import App, command
from gerund_client.cli.debug import wording
from gerund_client.cli.debug.following import notice, until_stopped
from gerund_client.cli.debug.timings import Profile, summarise, trace
from gerund_client.cli.inputs import InputSources, input_options
from gerund_client.cli.parameters import FILE, model_argument
from gerund_client.cli.served import input_specs
from gerund_client.cli.text import counted, duration_text, to_json

_MOST_OPERATORS = 6


@command
@model_argument
@input_options
@click.option(
    "--count", type=click.IntRange(min=1), default=20, show_default=True, help="Runs to time."
)
@click.option(
    "--top", type=click.IntRange(min=0), default=15, show_default=True, help="Rows to list."
)
@click.option(
    "--trace", "path", type=FILE, metavar="TRACE.json", help="Write a trace for Perfetto."
)
def main(
    app: App, name: str, sources: InputSources, count: int, top: int, path: Path | None
) -> None:
    """Time each task of the loaded model NAME.

    It times the requests that others send. Given inputs, it sends its own.
    """
    steps: list[Record] = []
    with app.connect() as client:
        send = _sender(client, name, sources) if sources.given else None
        with client.subscribe(name, profile=True) as stream, until_stopped():
            if send is None:
                notice(
                    app, f"waiting for {counted(count, 'request')} to {name}; --random sends some"
                )
            with app.working(f"Profiling {name}") as doing:
                while len(steps) < count:
                    if send:
                        send()
                    if (record := stream.get()) and record.kind == "step_end":
                        steps.append(record)
                        doing(f"Profiling {name}: {len(steps)} of {count}")
    if not steps:
        raise GerundError(Code.CANCELLED, f"stopped before {name} had a request to time")
    if path:
        path.write_text(to_json(trace(name, steps)) + "\n")
    profile = summarise(steps)
    app.data({"model": name, **asdict(profile), "trace": path})
    _report(app, name, profile, top)
    if path:
        app.say(f"Wrote {path}; open it at ui.perfetto.dev")


def _sender(client: Client, name: str, sources: InputSources) -> Callable[[], object]:
    inputs = sources.read(input_specs(client, name))
    # The first run of a shape also plans it.
    client.infer(name, inputs)
    return lambda: client.infer(name, inputs)


def _report(app: App, name: str, profile: Profile, top: int) -> None:
    def cost(seconds: float) -> list[str]:
        return [duration_text(seconds), f"{seconds / (profile.task_seconds or 1):.1%}"]

    app.say(
        f"{name}: {duration_text(profile.seconds)} a run over {counted(profile.steps, 'run')}, "
        f"{duration_text(profile.task_seconds)} of it in {counted(len(profile.tasks), 'task')}",
        bold=True,
    )
    app.table(
        ["TYPE", ">TASKS", ">TIME", ">SHARE"],
        ([entry.op_type, entry.tasks, *cost(entry.seconds)] for entry in profile.types),
    )
    if top and profile.modules:
        app.say()
        app.table(
            ["MODULE", ">TASKS", ">TIME", ">SHARE"],
            ([entry.module, entry.tasks, *cost(entry.seconds)] for entry in profile.modules[:top]),
        )
    if top:
        app.say()
        rows = []
        for task in profile.tasks[:top]:
            fused = [
                *task.operators[:_MOST_OPERATORS],
                *["..."] * (len(task.operators) > _MOST_OPERATORS),
            ]
            place = wording.provenance_text(task.module, task.source) if task.source else ""
            rows.append([task.op_name + place, task.kernel, *cost(task.seconds), " ".join(fused)])
        app.table(["TASK", "KERNEL", ">TIME", ">SHARE", "OPERATORS"], rows)
