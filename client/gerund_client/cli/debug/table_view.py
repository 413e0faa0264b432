"""Which rows of the live table show, and in what order, as keys have set it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_LINES = {"\x1b[A": -1, "\x1bOA": -1, "k": -1, "\x1b[B": 1, "\x1bOB": 1, "j": 1}
_PAGES = {"\x1b[5~": -1, "b": -1, "\x1b[6~": 1, " ": 1}
_HOME, _END = ("g", "\x1b[H", "\x1bOH", "\x1b[1~"), ("G", "\x1b[F", "\x1bOF", "\x1b[4~")
_ESCAPE, _ENTER, _BACKSPACE = "\x1b", ("\r", "\n"), ("\x7f", "\b")


@dataclass
class TableView:
    headers: Sequence[str]
    top: int = 0
    # None is the table's own order.
    sorted_by: int | None = None
    is_reversed: bool = False
    holds_peaks: bool = False
    search: str = ""
    is_typing: bool = False
    has_quit: bool = False

    def press(self, key: str, page: int) -> None:
        """`page` is the number of rows on the screen."""
        if key == _ESCAPE:
            self.search, self.is_typing = "", False
        elif key in _LINES and (len(key) > 1 or not self.is_typing):
            self.top += _LINES[key]
        elif self.is_typing:
            self._type(key)
        elif key in _PAGES:
            self.top += _PAGES[key] * page
        elif key in (*_HOME, *_END):
            self.top = 0 if key in _HOME else 2**31
        elif key == "/":
            self.search, self.is_typing = "", True
        elif key == "s":
            numeric = (i for i, header in enumerate(self.headers) if header.startswith(">"))
            self.sorted_by, self.top = (
                next((i for i in numeric if i > (self.sorted_by or 0)), None),
                0,
            )
        elif key == "r":
            self.is_reversed, self.top = not self.is_reversed, 0
        elif key == "p":
            self.holds_peaks = not self.holds_peaks
        elif key == "q":
            self.has_quit = True

    def _type(self, key: str) -> None:
        if key in _ENTER:
            self.is_typing = False
        elif key in _BACKSPACE:
            self.search = self.search[:-1]
        elif key.isprintable():
            self.search, self.top = self.search + key, 0

    def arranged(self, rows: Iterable[Sequence[str]]) -> list[Sequence[str]]:
        """The rows whose name or operator has every word of the search, in order."""
        words = self.search.casefold().split()
        found = [row for row in rows if all(w in " ".join(row[:2]).casefold() for w in words)]
        if (column := self.sorted_by) is not None:
            found.sort(key=lambda row: -_magnitude(row[column]))
        return found[::-1] if self.is_reversed else found

    def window(self, rows: Sequence[Sequence[str]], page: int) -> Sequence[Sequence[str]]:
        self.top = max(0, min(self.top, len(rows) - page))
        return rows[self.top : self.top + page]

    @property
    def footer(self) -> str:
        if self.is_typing:
            return f"/{self.search}"
        order = "" if self.sorted_by is None else f": {self.headers[self.sorted_by][1:]}"
        return (
            f"↑↓ scroll  s sort{order}  r reverse{': on' * self.is_reversed}  "
            f"/ search{f': {self.search}' * bool(self.search)}  "
            f"p peaks{': held' * self.holds_peaks}  q quit"
        )


def _magnitude(cell: str) -> float:
    number = 0.0 if cell == "-" else abs(float(cell.strip(">×").replace(",", "")))
    return math.inf if math.isnan(number) else number
