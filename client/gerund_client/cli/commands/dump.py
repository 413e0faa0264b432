"""`gectl dump`."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import click

from gerund.errors import GerundError
from gerund.wire.records import Record
from gerund.wire.selection import DATA, MODES, MOST_BINS, PATTERN_FIELDS, Selection
from gerund_client.cli.app import App, command
from gerund_client.cli.debug import wording
from gerund_client.cli.debug.acl import Blacklist, read_acl
from gerund_client.cli.debug.float16_risk import Float16Risk
from gerund_client.cli.debug.following import Follower, notice, until_stopped
from gerund_client.cli.debug.tables import Latest
from gerund_client.cli.parameters import FILE, model_argument
from gerund_client.cli.text import counted

Sink = Callable[[Record | None], None]


class Folder(Protocol):
    def add(self, record: Record) -> None: ...

    def close(self) -> None: ...


@command
@model_argument
@click.option("--op", "ops", multiple=True, metavar="GLOB", help="Operators by name.")
@click.option("--type", "types", multiple=True, metavar="OP", help="Operators by type.")
@click.option("--tensor", "tensors", multiple=True, metavar="GLOB", help="Tensors by name.")
@click.option("--module", "modules", multiple=True, metavar="GLOB", help="Operators by module.")
@click.option(
    "--mode", type=click.Choice(MODES), help="Which of an operator's tensors.  [default: output]"
)
@click.option("--buffers", is_flag=True, help="Also the scratch memory of the operators' tasks.")
@click.option("--steps", metavar="0|5|10-20", help="Only these runs, counted from now; then stop.")
@click.option("--every", type=click.IntRange(min=1), metavar="N", help="Only one run in N.")
@click.option("--data", type=click.Choice(DATA), help="[default: stats, or with --out tensor]")
@click.option(
    "--histogram",
    type=click.IntRange(1, MOST_BINS),
    is_flag=False,
    flag_value=16,
    metavar="[BINS]",
    help="Add a histogram to the statistics.",
)
@click.option("--overflow", is_flag=True, help="Only the operators that make NaN or Inf.")
@click.option("--lossless", is_flag=True, help="Slow the model down rather than lose records.")
@click.option("--count", type=click.IntRange(min=1), metavar="N", help="Stop after N tensors.")
@click.option("--out", type=FILE, metavar="DIR", help="Write files into this folder.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["npy", "ascend"]),
    help="Of the files.  [default: npy, or with --config ascend]",
)
@click.option("--config", type=FILE, metavar="ACL.json", help="Take defaults from this file.")
@click.option("--fp16-risk", is_flag=True, help="Rank tensors by how near float16's limits.")
def main(
    app: App,
    name: str,
    count: int | None,
    form: str | None,
    config: Path | None,
    fp16_risk: bool,
    **given: Any,
) -> None:
    """Stream tensors, or their statistics, from the model NAME while it serves.

    With no --op, --type, --tensor or --module it covers every value that is written to memory.
    A pattern also gets the values that fusion hid, recomputed; the table marks those with a star.
    """
    options = (read_acl(config, name) if config else {}) | {k: v for k, v in given.items() if v}
    out, blacklist = options.pop("out", None), options.pop("blacklist", Blacklist())
    selection = _selection(options, saving=out is not None, everything=fp16_risk)
    if form and not out:
        raise click.UsageError("--format needs --out")
    if form == "ascend" and selection.data != "tensor":
        raise click.UsageError("Ascend's files hold tensors, so they need --data tensor")
    is_ascend = form == "ascend" or bool(config and not form and selection.data == "tensor")
    risk = Float16Risk() if fp16_risk else None
    with until_stopped(), ExitStack() as stack:
        client = stack.enter_context(app.connect())
        records = stack.enter_context(closing(Follower(app, client, name, selection)))
        sinks = [_saver(app, stack, out, is_ascend)] if out else []
        sinks.append(_display(app, stack, name, selection, risk))
        wanted = (None if record and record in blacklist else record for record in records)
        _pump(wanted, sinks, count, "overflow" if selection.overflow else "tensor")


def _selection(options: dict[str, Any], *, saving: bool, everything: bool) -> Selection:
    if not options.get("data"):
        options["data"] = "tensor" if saving else "stats"
    if everything and not any(options.get(key) for key in PATTERN_FIELDS):
        # What is fused here may be stored, and so rounded, wherever the model is taken next.
        options["ops"] = ["*"]
    try:
        return Selection.from_wire(options)
    except GerundError as error:
        raise click.UsageError(error.message) from None


def _pump(
    records: Iterable[Record | None], sinks: list[Sink], count: int | None, kind: str
) -> None:
    seen = 0
    for record in records:
        for sink in sinks:
            sink(record)
        seen += record is not None and record.kind == kind
        if seen == count:
            return


def _saver(app: App, stack: ExitStack, out: Path, is_ascend: bool) -> Sink:
    from gerund.format.ascend import AscendFolder
    from gerund.format.dump_folder import DumpFolder

    folder: Folder = AscendFolder(out) if is_ascend else DumpFolder(out)
    saved = 0
    stack.callback(lambda: notice(app, f"wrote {counted(saved, 'record')} to {out}"))
    stack.callback(folder.close)

    def save(record: Record | None) -> None:
        nonlocal saved
        if record:
            folder.add(record)
            saved += record.kind in ("tensor", "overflow")

    return save


def _display(
    app: App, stack: ExitStack, name: str, selection: Selection, risk: Float16Risk | None
) -> Sink:
    summary = Latest(histogram=bool(selection.histogram)) if risk is None else risk
    table = None
    if _owns_terminal() and not (app.json or selection.overflow):
        from gerund_client.cli.debug.live import LiveTable

        table = stack.enter_context(LiveTable(app, name, summary))
    else:
        notice(app, f"watching {name}")
        if risk is not None:
            stack.callback(_print_ranking, app, risk)

    def show(record: Record | None) -> None:
        if record and not table and (risk is None or record.kind in ("gap", "overflow")):
            _print_record(app, record)
        if record and record.kind == "tensor":
            summary.add(record if record.array is None else replace(record, array=None))
        if table:
            table.show(record)

    return show


def _owns_terminal() -> bool:
    """A live table in a background job would draw over what the shell and other commands print."""
    if not sys.stdout.isatty():
        return False
    try:
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    except OSError:
        # It is not this session's terminal, so no job control applies.
        return True


def _print_record(app: App, record: Record) -> None:
    if app.json:
        app.data(record.to_data())
    elif record.kind != "step_end":
        app.say(wording.line(record))


def _print_ranking(app: App, risk: Float16Risk) -> None:
    for entry in risk.data():
        app.data(entry)
    app.table(risk.headers, risk.rows())
