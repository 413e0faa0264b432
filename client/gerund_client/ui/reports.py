"""Overflow and watch reports, for the page."""

import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gerund.runtime.debug.statistics import with_histogram
from gerund.wire.codec import Fields
from gerund.wire.records import Record
from gerund.wire.reports import OverflowGroup, OverflowReport
from gerund_client.cli.debug import wording
from gerund_client.cli.debug.report_folder import inputs_file, replay_command, write_report
from gerund_client.ui.history import Served, Step
from gerund_client.ui.selections import BINS


def group_rows(groups: Sequence[OverflowGroup]) -> list[Fields]:
    names = ("op_name", "op_type", "module", "cause", "message", "count", "last_time", "watch")
    return [
        {name: getattr(group, name) for name in names}
        | {
            "reports": [
                {"id": report.id, "time": report.time, "request": ", ".join(report.request_ids)}
                for report in reversed(group.reports)
            ]
        }
        for group in groups
    ]


def step_of(report: OverflowReport) -> Step:
    """Its tensors, to be looked at as those of a live step are."""
    step = Step(Served(report.model, report.checksum), report.record)
    for _, record in _tensors(report):
        if record.array is None or record.stats is None:
            step.statistics[record.tensor_name] = record
        else:
            stats = with_histogram(record.stats, record.array, BINS)
            step.tensors[record.tensor_name] = replace(record, stats=stats)
    return step


def describe_report(report: OverflowReport, checksum: str) -> Fields:
    commands = []
    if "request" in report.parts:
        save = ["gectl", "overflow", report.model, f"--request={report.request_ids[0]}"]
        commands = [
            shlex.join([*save, "--out", "reports"]),
            replay_command(report, inputs_file(report, Path("reports"))),
        ]
    return {
        "id": report.id,
        "message": report.record.message,
        "request": ", ".join(report.request_ids),
        "time": report.time,
        "is_of_another_version": report.checksum != checksum,
        "commands": commands,
        "tensors": [
            {
                "role": role,
                "name": record.tensor_name,
                "type": wording.type_text(record),
                "stats": wording.stats_cells(record),
            }
            for role, record in _tensors(report)
        ],
    }


def zipped(report: OverflowReport) -> bytes:
    """The folder `reports` that the first command would write."""
    with tempfile.TemporaryDirectory() as folder:
        write_report(report, Path(folder, "reports"))
        return Path(shutil.make_archive(f"{folder}/all", "zip", folder, "reports")).read_bytes()


def _tensors(report: OverflowReport) -> list[tuple[str, Record]]:
    roles = [
        *(("request", record) for record in report.inputs.values()),
        *(("variable", record) for record in report.variables.values()),
        *((f"input {record.index}", record) for record in report.record.inputs),
        (f"{report.record.io} {report.record.index}", report.record),
    ]
    return [(role, record) for role, record in roles if record.stats]
