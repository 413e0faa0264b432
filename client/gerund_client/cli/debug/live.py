"""A table on the terminal that follows a stream."""

import time
from collections.abc import Iterable, Sequence
from typing import Self

from rich.cells import cell_len
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gerund.wire.records import Record
from gerund_client.cli.app import App, make_table
from gerund_client.cli.debug import wording
from gerund_client.cli.debug.tables import Summary
from gerund_client.cli.text import counted, printable

_REDRAW_SECONDS = 0.25
_SHORTEST_NAME = 24
# What gives way, in this order, when the terminal is too narrow.
_DISPENSABLE = (">L2", "TYPE", "OPERATOR", ">MEAN")


class LiveTable:
    """Shows as many rows as fit, and leaves the whole table behind when it ends."""

    def __init__(self, app: App, name: str, summary: Summary) -> None:
        self._console, self._name, self._summary = app.console, name, summary
        self._live = Live(console=app.console, auto_refresh=False, transient=True)
        self._steps = self._dropped = self._overflows = 0
        self._last_overflow = ""
        self._drawn = 0.0
        self._is_stale = True

    def show(self, record: Record | None) -> None:
        if record:
            self._note(record)
        if self._is_stale and time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._live.update(self._render(max(1, self._console.height - 5)), refresh=True)
            self._drawn, self._is_stale = time.monotonic(), False

    def _note(self, record: Record) -> None:
        self._is_stale = True
        if record.kind == "step_end":
            self._steps += 1
        elif record.kind == "overflow":
            self._overflows += 1
            self._last_overflow = wording.line(record)
        elif record.kind == "gap":
            self._dropped += record.dropped
            if record.message:
                self._console.print(Text(printable(wording.line(record)), style="yellow"))

    def _render(self, most: int | None) -> Group:
        facts = [counted(self._steps, "step"), counted(len(self._summary), "tensor")]
        if most is not None and len(self._summary) > most:
            facts[-1] += f" ({most} shown)"
        facts += [f"{counted(self._dropped, 'record')} lost"] * bool(self._dropped)
        facts += [counted(self._overflows, "overflow")] * bool(self._overflows)
        status = ", ".join(facts) if len(self._summary) else "waiting for a request"
        parts: list[Text | Table] = [Text(f"{self._name}: {status}", style="bold")]
        if len(self._summary):
            parts.append(
                _fitted(self._summary.headers, self._summary.rows(most), self._console.width)
            )
        if self._last_overflow:
            parts.append(Text(printable(self._last_overflow), style="red"))
        return Group(*parts)

    def __enter__(self) -> Self:
        self._live.start()
        self.show(None)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        if len(self._summary) or self._last_overflow:
            self._console.print(self._render(None))


def _fitted(headers: Sequence[str], rows: Iterable[Sequence[str]], width: int) -> Table:
    """One line for each row. Names lose their beginning, which neighbours tend to share."""
    columns = {
        header: [printable(cell) for cell in cells]
        for header, *cells in zip(headers, *rows, strict=True)
    }
    names = columns.pop(headers[0])

    def room() -> int:
        widths = (max(map(cell_len, [h.lstrip(">"), *cells])) for h, cells in columns.items())
        return width - sum(used + 2 for used in widths)

    for header in _DISPENSABLE:
        if room() < min(_SHORTEST_NAME, max(map(len, names))):
            columns.pop(header, None)
    most = max(room(), _SHORTEST_NAME // 2)
    names = [name if len(name) <= most else f"…{name[1 - most :]}" for name in names]
    return make_table([headers[0], *columns], zip(names, *columns.values(), strict=True))
