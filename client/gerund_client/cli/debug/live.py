"""A table on the terminal that follows a stream."""

import re
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Self

from rich.cells import cell_len
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gerund.wire.records import Record
from gerund_client.cli.app import App, make_table
from gerund_client.cli.debug import wording
from gerund_client.cli.debug.keys import key_presses
from gerund_client.cli.debug.table_view import TableView
from gerund_client.cli.debug.tables import Summary
from gerund_client.cli.text import counted, printable

_REDRAW_SECONDS = 0.25
_KEY_SECONDS = 0.02
_SHORTEST_NAME = 36
# What gives way, in this order, when the terminal is too narrow.
_DISPENSABLE = (">L2", "TYPE", ">STEP", "OPERATOR", ">MEAN")


class LiveTable:
    """Shows as many rows as fit, and leaves the whole table behind when it ends."""

    def __init__(self, app: App, name: str, summary: Summary) -> None:
        self._console, self._name, self._summary = app.console, name, summary
        self._live = Live(console=app.console, auto_refresh=False, transient=True)
        self._steps = self._dropped = self._overflows = 0
        self._last_overflow = ""
        self._view, self._stack = TableView(summary.headers), ExitStack()
        self._drawn = self._polled = 0.0
        self._is_stale = True

    def show(self, record: Record | None) -> None:
        if record:
            self._note(record)
        if time.monotonic() - self._polled < _KEY_SECONDS:
            return
        self._polled, page = time.monotonic(), max(1, self._console.height - 6)
        keys = self._read_keys()
        for key in keys:
            self._view.press(key, page)
        if self._view.has_quit:
            raise KeyboardInterrupt
        if keys or (self._is_stale and time.monotonic() - self._drawn > _REDRAW_SECONDS):
            self._live.update(self._render(page), refresh=True)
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
        view = self._view
        found = view.arranged(self._summary.rows(peaks=view.holds_peaks))
        rows = found if most is None else view.window(found, most)
        facts[-1] += f" ({len(found):,} found)" * bool(view.search)
        if len(rows) < len(found):
            facts.append(f"rows {view.top + 1} to {view.top + len(rows)}")
        facts += [f"{counted(self._dropped, 'record')} lost"] * bool(self._dropped)
        facts += [counted(self._overflows, "overflow")] * bool(self._overflows)
        status = ", ".join(facts) if len(self._summary) else "waiting for a request"
        parts: list[Text | Table] = [Text(f"{self._name}: {status}", style="bold")]
        if rows:
            parts.append(_fitted(view, rows, self._console.width))
        if self._last_overflow:
            parts.append(Text(printable(self._last_overflow), style="red"))
        if most is not None:
            parts.append(Text(view.footer, style="dim", no_wrap=True))
        return Group(*parts)

    def __enter__(self) -> Self:
        self._read_keys = self._stack.enter_context(key_presses())
        self._stack.enter_context(self._live)
        self.show(None)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        if len(self._summary) or self._last_overflow:
            self._console.print(self._render(None))


def _fitted(view: TableView, rows: Iterable[Sequence[str]], width: int) -> Table:
    """One line for each row."""
    headers = view.headers
    columns = {
        header: [printable(cell) for cell in cells]
        for header, *cells in zip(headers, *rows, strict=True)
    }
    names = columns.pop(headers[0])

    def room() -> int:
        widths = (max(map(cell_len, [h.lstrip(">"), *cells])) for h, cells in columns.items())
        return width - sum(used + 2 for used in widths)

    for header in _DISPENSABLE:
        if header != headers[view.sorted_by or 0] and room() < min(
            _SHORTEST_NAME, max(map(len, names))
        ):
            columns.pop(header, None)
    most = max(room(), _SHORTEST_NAME // 3)
    names = [shortened(name, most) for name in names]
    return make_table([headers[0], *columns], zip(names, *columns.values(), strict=True))


def shortened(name: str, most: int) -> str:
    """Within that many columns. Words give way and numbers stay, since they tell layers apart."""
    if cell_len(name) <= most:
        return name
    name = re.sub(r"[_/]output_0$", "", name)
    # Neighbours share the folders that come before the first number.
    while cell_len(name) > most and (start := re.match(r"(…/|/)?[^/\d…]+/", name)):
        name = f"…/{name[start.end() :]}"
    for letters in range(8, -1, -1):
        if cell_len(name) > most:
            name = re.sub(rf"([^\W\d]{{{letters}}})[^\W\d]+(…|[^\W\d])", r"\1…", name)
    if cell_len(name) > most:
        name = re.sub(r"\D+", "…", name)
    return name if cell_len(name) <= most else f"{name[: most - 1]}…"
