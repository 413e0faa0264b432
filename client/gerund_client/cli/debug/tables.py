"""What `gectl dump` keeps of a stream: each tensor's latest statistics, and their peaks."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from gerund.wire.records import Record, Stats
from gerund_client.cli.debug import wording


class Summary(Protocol):
    @property
    def headers(self) -> Sequence[str]: ...

    def __len__(self) -> int: ...

    def add(self, record: Record) -> None: ...

    def rows(self, *, peaks: bool = False) -> Iterable[Sequence[str]]:
        """Those that matter most come first. `peaks` asks for each number's extreme so far."""


class Latest:
    def __init__(self, *, histogram: bool) -> None:
        self.headers = ["TENSOR", "OPERATOR", "TYPE", *wording.STATS_HEADERS]
        self.headers += ["HISTOGRAM"] * histogram
        self._records: dict[Hashable, Record] = {}
        self._peaks: dict[Hashable, Stats] = {}

    def __len__(self) -> int:
        return len(self._records)

    def add(self, record: Record) -> None:
        key = record.op_name, record.io, record.index, record.rank
        self._records[key] = record
        if record.stats:
            self._peaks[key] = _extremes(self._peaks.get(key, record.stats), record.stats)

    def rows(self, *, peaks: bool = False) -> Iterable[Sequence[str]]:
        records = (
            replace(record, stats=self._peaks.get(key)) if peaks else record
            for key, record in self._records.items()
        )
        for record in sorted(records, key=_is_finite):
            operator = wording.operator_text(record) + "*" * record.recomputed
            row = [wording.label(record), operator, wording.type_text(record)]
            row += wording.stats_cells(record)
            if record.stats and record.stats.histogram:
                row.append(wording.sparkline(record.stats.histogram))
            yield row


def _is_finite(record: Record) -> bool:
    stats = record.stats
    return not stats or not (stats.nan_count or (stats.inf_count and not record.masked))


def _extremes(held: Stats, new: Stats) -> Stats:
    """With no finite element a step's min, max and mean are NaN, which any number replaces."""

    def most(pick: Callable[..., float], *numbers: float, **how: Any) -> float:
        return pick((n for n in numbers if not math.isnan(n)), default=math.nan, **how)

    return Stats(
        most(min, held.min, new.min),
        most(max, held.max, new.max),
        most(max, held.mean, new.mean, key=abs),
        max(held.l2, new.l2),
        max(held.nan_count, new.nan_count),
        max(held.inf_count, new.inf_count),
        new.histogram,
    )
