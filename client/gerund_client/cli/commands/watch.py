"""`gectl watch`."""

import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from gerund.errors import GerundError
from gerund.format.recording import Recording
from gerund.wire.codec import Fields
from gerund.wire.conditions import STATISTICS, Condition
from gerund.wire.selection import MODES, PATTERN_FIELDS
from gerund_client import watches
from gerund_client.blocking import BlockingRunner
from gerund_client.cli.app import App, command
from gerund_client.cli.debug.following import notice, until_stopped
from gerund_client.cli.parameters import FILE, model_argument
from gerund_client.cli.text import counted
from gerund_client.operations import Endpoint


@command
@model_argument
@click.option(
    "--when",
    metavar="CONDITION",
    help=f"Such as 'max > 1000 or nan_count > 0', on {', '.join(STATISTICS)}.",
)
@click.option("--baseline", type=FILE, metavar="DIR", help="Watch for drift from this recording.")
@click.option("--op", "ops", multiple=True, metavar="GLOB", help="Operators by name.")
@click.option("--type", "types", multiple=True, metavar="OP", help="Operators by type.")
@click.option("--tensor", "tensors", multiple=True, metavar="GLOB", help="Tensors by name.")
@click.option("--module", "modules", multiple=True, metavar="GLOB", help="Operators by module.")
@click.option(
    "--mode", type=click.Choice(MODES), help="Which of an operator's tensors.  [default: output]"
)
@click.option("--every", type=click.IntRange(min=1), metavar="N", help="Only one run in N.")
@click.option("--store", is_flag=True, help="Keep the watch with the model, and return.")
@click.option("--list", "listing", is_flag=True, help="List the model's watches.")
@click.option("--remove", metavar="ID", help="Remove this watch.")
def main(app: App, name: str, listing: bool, remove: str | None, **options: Any) -> None:
    """Check the tensors of the model NAME on live traffic, and save a report of each hit.

    It prints hits until Ctrl-C, unless the watch is stored. `gectl overflow` shows the reports.
    With no selection, --baseline covers the model's inputs and outputs, and --when alone every
    value that is written to memory.
    """
    if listing + (remove is not None) + any(options.values()) > 1:
        raise click.UsageError("--list and --remove go with no other option")
    run = BlockingRunner().run
    with closing(Endpoint(app.socket)) as endpoint:
        if listing:
            _list(app, name, run(endpoint.ask("watches", model=name))["watches"])
        elif remove is not None:
            run(endpoint.ask("remove_watch", model=name, watch=remove))
            app.data({"model": name, "removed": remove})
            app.say(f"Removed the watch {remove} of {name}")
        else:
            _add(app, endpoint, name, **options)


def _add(
    app: App,
    endpoint: Endpoint,
    name: str,
    when: str | None,
    baseline: Path | None,
    store: bool,
    **selection: Any,
) -> None:
    if when is None and baseline is None:
        raise click.UsageError("say what to watch for, with --when or --baseline")
    try:
        when = None if when is None else Condition(when).text
    except GerundError as error:
        raise click.UsageError(error.message) from None
    recording = Recording(baseline) if baseline else None
    if recording and not any(selection[key] for key in PATTERN_FIELDS):
        first = recording[0]
        selection["tensors"] = [*first.inputs, *first.outputs]
    request = {"model": name, "selection": selection, "when": when, "store": store}
    with ExitStack() as stack:
        if not store:
            stack.enter_context(until_stopped())
        starting = stack.enter_context(ExitStack())
        doing = starting.enter_context(app.working(f"Setting a watch on {name}"))

        def show(item: Fields) -> None:
            if recording and "exchange" in item:
                doing(f"Measuring the baseline: {item['exchange']:,} of {len(recording):,}")
            elif "watching" in item:
                starting.close()
                notice(app, f"watching {name}")
            elif "hit" in item:
                _show_hit(app, item["hit"])

        watch = BlockingRunner().run(watches.watch(endpoint, request, recording, show))
        starting.close()
        if store:
            app.data(watch)
            app.say(f"Stored the watch {watch['id']} of {name}: {_purpose(watch)}")
        else:
            notice(app, f"the watch was removed, or {name} was unloaded")


def _show_hit(app: App, hit: Fields) -> None:
    app.data(hit)
    clock = time.strftime("%H:%M:%S", time.localtime(hit["time"]))
    app.say(f"{clock}  request {', '.join(hit['request_ids'])}  {hit['message']}")


def _list(app: App, name: str, found: list[Fields]) -> None:
    app.data(found)
    if not found:
        app.say(f"{name} has no watches.")
        return
    app.table(
        ["ID", "FOR", "IN", "STORED", ">CHECKED", ">HITS"],
        (
            [
                *(watch["id"], _purpose(watch), _scope(watch["selection"])),
                *("yes" if watch["stored"] else "no", f"{watch['checked']:,}", watch["hits"]),
            ]
            for watch in found
        ),
    )
    for watch in found:
        if watch["problem"]:
            app.warn(f"the watch {watch['id']} sees nothing since a reload: {watch['problem']}")


def _purpose(watch: Fields) -> str:
    count = watch["baseline_requests"]
    drift = f"drift from {counted(count, 'request')}" if count else None
    return ", or ".join(filter(None, [watch["when"], drift]))


def _scope(selection: Fields) -> str:
    given = (f"{key} {' '.join(selection[key])}" for key in PATTERN_FIELDS if selection[key])
    mode = {"input": ", inputs", "all": ", inputs and outputs"}.get(selection["mode"], "")
    every = f", one run in {selection['every']:,}" if selection["every"] > 1 else ""
    return ("; ".join(given) or "every stored value") + mode + every
