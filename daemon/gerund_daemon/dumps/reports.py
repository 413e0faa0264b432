"""The overflow store: a count for each blamed operator, and its first and last reports."""

import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import structlog
import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields
from gerund_daemon.dumps.report_files import ReportFiles, stored_size
from gerund_daemon.models.store import ModelRecord

_MOST_GROUPS = 1024
_REPORTS_PER_GROUP = 8
# No report takes more than this part of the store; its tensors are left out instead.
_LARGEST_SHARE = 4
# Counts without a report reach the disk within this many seconds.
_SAVE_INTERVAL = 0.25

Key = tuple[str, str, str, bool, str]

log = structlog.get_logger()


@dataclass(slots=True)
class _Tally:
    model: str
    op_name: str
    op_type: str
    is_fault: bool
    # The id of the watch that these are hits of, or empty.
    watch: str
    first_time: float
    last_time: float = 0.0
    last_request_ids: list[str] = field(default_factory=list)
    count: int = 0
    inferred: int = 0
    cause: str = ""
    message: str = ""

    def add(self, incident: Fields) -> None:
        self.count += 1
        self.inferred += "cause" not in incident
        self.last_time, self.last_request_ids = incident["time"], incident["request_ids"]
        self.cause = incident.get("cause", self.cause)
        self.message = incident.get("message", self.message)


@dataclass(slots=True)
class _Group:
    tally: _Tally
    # Each report's header and size by its id, oldest first.
    reports: dict[str, tuple[Fields, int]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(size for _, size in self.reports.values())

    def give_up_report(self) -> str:
        """The first is kept longest, since it shows how the trouble began."""
        report_id = list(self.reports)[min(1, len(self.reports) - 1)]
        del self.reports[report_id]
        return report_id


class ReportStore:
    """`keep_saving` must run in a task. A disk that fails costs reports, and never a request."""

    def __init__(self, folder: Path, most_bytes: Callable[[], int]) -> None:
        self._files = ReportFiles(folder)
        self._most_bytes = most_bytes
        self._groups: dict[Key, _Group] = {}
        self._unusable: GerundError | None = None
        self._unsaved = trio.Event()
        self._disk = trio.Lock()

    async def keep_saving(
        self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        try:
            self._restore(*await trio.to_thread.run_sync(self._files.open))
        except GerundError as error:
            self._unusable = error
            log.error("overflow_store_unusable", reason=error)
        task_status.started()
        try:
            while True:
                await self._unsaved.wait()
                await trio.sleep(_SAVE_INTERVAL)
                await self._save()
        finally:
            if self._unsaved.is_set():
                await self._save()

    async def note(self, model: ModelRecord, incident: Fields, payload: Buffer) -> None:
        """Count an incident. If it comes with a report, that is on disk when this returns.

        The incident then has the `report_id` in its place.
        """
        if self._unusable:
            return
        incident["model"] = model.name
        group = self._group(incident)
        group.tally.add(incident)
        self._unsaved.set()
        if report := incident.pop("report", None):
            report_id = f"{int(incident['time'] * 1e6):014x}-{secrets.token_hex(3)}"
            origin = {"id": report_id, "checksum": model.checksum, "device": model.options.device}
            facts = {"model": model.name, "request_id": ",".join(incident["request_ids"])}
            event = "watch_hit" if "watch" in incident else "overflow"
            log.warning(event, **facts, reason=incident["message"], report=report_id)
            await self._save(group, incident | report | origin, payload)
            incident["report_id"] = report_id

    def groups(self, model: str) -> list[Fields]:
        """The operator that was blamed last comes first."""
        self._check_usable()
        found = [group for group in self._groups.values() if group.tally.model == model]
        return [
            asdict(group.tally) | {"reports": [header for header, _ in group.reports.values()]}
            for group in sorted(found, key=lambda group: -group.tally.last_time)
        ]

    async def read(self, report_id: str) -> tuple[Fields, Buffer]:
        self._check_usable()
        async with self._disk:
            if not any(report_id in group.reports for group in self._groups.values()):
                raise GerundError(
                    Code.NOT_FOUND, f"no overflow report has the id {report_id!r:.60}"
                )
            return await trio.to_thread.run_sync(self._files.read, report_id)

    async def clear(self, model: str) -> None:
        with trio.CancelScope(shield=True):
            async with self._disk:
                gone = [self._groups.pop(key) for key in list(self._groups) if key[0] == model]
                report_ids = [report_id for group in gone for report_id in group.reports]
                await trio.to_thread.run_sync(self._files.remove, report_ids)
        await self._save()

    def _check_usable(self) -> None:
        if self._unusable:
            raise GerundError(self._unusable.code, self._unusable.message)

    def _group(self, incident: Fields) -> _Group:
        key = _key(incident)
        if key not in self._groups:
            self._groups[key] = _Group(_Tally(*key, first_time=incident["time"]))
        return self._groups[key]

    def _restore(self, counts: list[Fields], headers: list[Fields]) -> None:
        self._groups = {_key(count): _Group(_Tally(**count)) for count in counts}
        for header in headers:
            group = self._group(header)
            group.reports[header["id"]] = header, stored_size(header)
            # The counts were lost, or a crash came between writing the report and them.
            if group.tally.count < len(group.reports):
                group.tally.add(header)

    async def _save(
        self, group: _Group | None = None, header: Fields | None = None, payload: Buffer = b""
    ) -> None:
        with trio.CancelScope(shield=True):
            async with self._disk:
                try:
                    if group and header and self._groups.get(_key(header)) is group:
                        await self._add(group, header, payload)
                    await self._shrink()
                    self._unsaved = trio.Event() if self._unsaved.is_set() else self._unsaved
                    counts = [asdict(group.tally) for group in self._groups.values()]
                    await trio.to_thread.run_sync(self._files.write_counts, counts)
                except GerundError as error:
                    log.error("overflow_not_saved", reason=error)

    async def _add(self, group: _Group, header: Fields, payload: Buffer) -> None:
        parts = header["parts"]
        while parts and stored_size(header) > self._most_bytes() // _LARGEST_SHARE:
            parts.popitem()
        kept = memoryview(payload)[: sum(parts.values())]
        await trio.to_thread.run_sync(self._files.write, header, kept)
        group.reports[header["id"]] = header, stored_size(header)

    async def _shrink(self) -> None:
        """The operator with the most to spare pays, so a flood cannot push out a rare fault."""
        gone: list[str] = []
        while len(self._groups) > _MOST_GROUPS:
            stalest = min(self._groups, key=lambda key: self._groups[key].tally.last_time)
            gone += self._groups.pop(stalest).reports
        groups = self._groups.values()
        gone += (g.give_up_report() for g in groups if len(g.reports) > _REPORTS_PER_GROUP)
        while sum(group.size for group in groups) > self._most_bytes():
            gone.append(max(groups, key=lambda g: (len(g.reports) > 1, g.size)).give_up_report())
        if gone:
            await trio.to_thread.run_sync(self._files.remove, gone)


def _key(incident: Fields) -> Key:
    operator = incident["op_name"], incident["op_type"]
    return incident["model"], *operator, incident["is_fault"], incident.get("watch", "")
