"""`gectl overflow`."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click

from gerund.errors import Code, GerundError
from gerund.wire.records import Record
from gerund.wire.reports import OverflowGroup, OverflowReport
from gerund.wire.selection import Selection
from gerund_client import Client
from gerund_client.cli.app import App, command
from gerund_client.cli.debug import wording
from gerund_client.cli.debug.following import Follower, notice, until_stopped
from gerund_client.cli.parameters import FILE, model_argument
from gerund_client.cli.text import counted


@command
@model_argument
@click.option("--follow", is_flag=True, help="Go on to show new overflows as they happen.")
@click.option("--out", type=FILE, metavar="DIR", help="Save each report, with inputs to replay.")
@click.option("--request", metavar="ID", help="Show the report of this request.")
@click.option("--clear", is_flag=True, help="Afterwards, remove the model's reports and counts.")
def main(
    app: App, name: str, follow: bool, out: Path | None, request: str | None, clear: bool
) -> None:
    """Show which operators of the model NAME made NaN or Inf, or faulted, and from what.

    The hits of `gectl watch` are here too. Reports are kept through restarts and unloads.
    """
    if request is not None and (follow or clear):
        raise click.UsageError("--request goes with neither --follow nor --clear")
    with app.connect() as client:
        saver = _Saver(app, client, out)
        if not follow:
            _summarise(app, client, name, saver, request, clear)
            return
        # Subscribed first, so that nothing falls between the summary and the stream.
        stream = Follower(app, client, name, Selection(overflow=True))
        with until_stopped(), closing(stream):
            _summarise(app, client, name, saver, request, clear)
            notice(app, f"watching {name}")
            for record in filter(None, stream):
                _show_live(app, record)
                if out:
                    saver.save(client.overflows(name))


class _Saver:
    """Writes each report once."""

    def __init__(self, app: App, client: Client, folder: Path | None) -> None:
        self._app, self._client, self._folder = app, client, folder
        # The file that replays each saved report, if its inputs were kept.
        self.replays: dict[str, Path | None] = {}

    def save(self, groups: Sequence[OverflowGroup], request: str | None = None) -> None:
        for report in (report for group in groups for report in group.reports):
            wanted = request is None or request in report.request_ids
            if self._folder and wanted and report.id not in self.replays:
                try:
                    whole = self._client.overflow_report(report.id)
                except GerundError as error:
                    # A newer report has just taken its place.
                    if error.code != Code.NOT_FOUND:
                        raise
                else:
                    from gerund_client.cli.debug.report_folder import write_report

                    self.replays[report.id] = write_report(whole, self._folder)


def _summarise(
    app: App, client: Client, name: str, saver: _Saver, request: str | None, clear: bool
) -> None:
    groups = client.overflows(name)
    if request is not None:
        groups = [g for g in groups if any(request in r.request_ids for r in g.reports)]
        if not groups:
            raise GerundError(Code.NOT_FOUND, f"no report of {name!r} is for request {request!r}")
    saver.save(groups, request)
    app.data({"model": name, "groups": [g.to_data() for g in groups], "replays": saver.replays})
    if not groups:
        app.say(f"No operator of {name} has made NaN or Inf, faulted, or tripped a watch.")
        return
    app.table(
        [">REQUESTS", "OPERATOR", "TYPE", "CAUSE", "FIRST", "LAST", ">REPORTS"],
        (
            [
                *(f"{g.count:,}", g.op_name, g.op_type, g.cause),
                *(_clock(g.first_time), _clock(g.last_time), len(g.reports)),
            ]
            for g in groups
        ),
    )
    for group in groups:
        reports = [r for r in group.reports if request is None or request in r.request_ids]
        if reports:
            _explain(app, group, reports[-1], saver)
    if clear:
        client.overflows(name, clear=True)
        notice(app, f"cleared {counted(sum(len(g.reports) for g in groups), 'report')}")


def _explain(app: App, group: OverflowGroup, report: OverflowReport, saver: _Saver) -> None:
    app.say()
    app.say(report.record.message, bold=True)
    if "request" not in report.parts:
        replay = "not possible: the request's inputs were not kept"
    elif path := saver.replays.get(report.id):
        from gerund_client.cli.debug.report_folder import replay_command

        replay = replay_command(report, path)
    else:
        replay = "--out DIR saves the request's inputs"
    inferred = f"{group.inferred:,} of them counted by their task, without a diagnosis"
    app.facts(
        {
            "module": report.record.module or None,
            "source": report.record.source or None,
            "request": f"{', '.join(report.request_ids)} at {_clock(report.time)}",
            "model": f"{report.checksum} on {report.device}",
            "replay": replay,
            "requests": f"{group.count:,}; {inferred}" if group.inferred else None,
        }
    )
    _show_tensors(app, report.record)


def _show_live(app: App, record: Record) -> None:
    app.data(record.to_data())
    app.say()
    if record.kind == "overflow":
        app.say(f"{_clock(record.time)}  request {', '.join(record.request_ids)}")
        app.say(record.message, bold=True)
        app.facts({"module": record.module or None, "source": record.source or None})
        _show_tensors(app, record)
    else:
        more = f"{counted(record.dropped, 'more request')} tripped the guard"
        app.say(f"{_clock(record.time)}  {record.message or more}")


def _show_tensors(app: App, record: Record) -> None:
    rows = [
        [f"{r.io} {r.index}", r.tensor_name, wording.type_text(r), *wording.stats_cells(r)]
        for r in (*record.inputs, record)
        if r.stats
    ]
    if rows:
        app.table(["", "TENSOR", "TYPE", *wording.STATS_HEADERS], rows)


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
