"""`gectl record`."""

from pathlib import Path

import click

from gerund.errors import Code, GerundError
from gerund.format.recording import RecordingWriter
from gerund_client.blocking import BlockingRunner
from gerund_client.cli.app import App, command
from gerund_client.cli.debug.following import notice, until_stopped
from gerund_client.cli.parameters import FILE, FiniteRange, model_argument
from gerund_client.cli.text import counted
from gerund_client.recordings import record

_MIB = 1 << 20


@command
@model_argument
@click.option("--out", type=FILE, required=True, metavar="DIR", help="The folder to write.")
@click.option(
    "--count",
    type=click.IntRange(1, 10**9),
    default=100,
    show_default=True,
    metavar="N",
    help="Stop after N requests.",
)
@click.option(
    "--max-size",
    type=FiniteRange(0.001, 10**9),
    default=1024,
    show_default=True,
    metavar="MIB",
    help="Stop before the requests and answers pass this size.",
)
def main(app: App, name: str, out: Path, count: int, max_size: float) -> None:
    """Save the next requests to the model NAME with their answers, whichever front they use.

    `load --verify`, `watch --baseline` and any command's --inputs take the folder. Ctrl-C ends
    the recording early, and keeps what it has.
    """
    writer = RecordingWriter(out)
    result = {"skipped": 0, "ended_by": "interrupt"}
    with until_stopped(), app.connect() as client, app.working(f"Recording {name}") as doing:
        described = client.inspect(name)
        generates = described.get("has_chat_template") or "generation" in described

        def progress(saved: int) -> None:
            if not saved:
                notice(app, f"waiting for {counted(count, 'request')} to {name}")
                if generates:
                    app.warn("generations are not recorded, only requests that carry tensors")
            doing(f"Recording {name}: {saved:,} of {count:,}")

        operation = record(client.socket_path, name, writer, count, int(max_size * _MIB), progress)
        result = BlockingRunner().run(operation)
    reason = {
        "max_bytes": f"the next request would pass --max-size, {max_size:g} MiB",
        "unloaded": f"{name} was unloaded",
        "interrupt": "it was interrupted",
    }.get(str(result["ended_by"]))
    if not writer.count:
        code = Code.RESOURCE_EXHAUSTED if result["ended_by"] == "max_bytes" else Code.CANCELLED
        raise GerundError(code, f"the recording is empty: {reason}")
    app.data({"model": name, "out": out, **result, "requests": writer.count})
    app.say(f"Saved {counted(writer.count, 'request')} in {out}" + f"; {reason}" * bool(reason))
    if result["skipped"]:
        app.warn(f"{result['skipped']:,} came faster than they could be saved, and were left out")
