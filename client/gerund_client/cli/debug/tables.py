"""What `gectl dump` keeps of a stream: each tensor's latest statistics, or its peak."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gerund.wire.records import Record
from gerund_client.cli.debug import wording
from gerund_client.cli.text import number_text

FLOAT16_LIMIT = 65504.0


class Summary(Protocol):
    @property
    def headers(self) -> Sequence[str]: ...

    def __len__(self) -> int: ...

    def add(self, record: Record) -> None: ...

    def rows(self, most: int | None = None) -> Iterable[Sequence[str]]:
        """With `most`, those that matter most."""


class Latest:
    def __init__(self, *, histogram: bool) -> None:
        self.headers = ["TENSOR", "OPERATOR", "TYPE", *wording.STATS_HEADERS]
        self.headers += ["HISTOGRAM"] * histogram
        self._records: dict[Hashable, Record] = {}

    def __len__(self) -> int:
        return len(self._records)

    def add(self, record: Record) -> None:
        self._records[record.op_name, record.io, record.index, record.rank] = record

    def rows(self, most: int | None = None) -> Iterable[Sequence[str]]:
        records = list(self._records.values())
        if most is not None and len(records) > most:
            records = sorted(records, key=_is_finite)[:most]
        for record in records:
            operator = wording.operator_text(record) + "*" * record.recomputed
            row = [wording.label(record), operator, wording.type_text(record)]
            row += wording.stats_cells(record)
            if record.stats and record.stats.histogram:
                row.append(wording.sparkline(record.stats.histogram))
            yield row


def _is_finite(record: Record) -> bool:
    stats = record.stats
    return not stats or not (stats.nan_count or (stats.inf_count and not record.masked))


@dataclass(slots=True)
class _Peak:
    record: Record
    magnitude: float

    @property
    def headroom(self) -> float:
        return FLOAT16_LIMIT / self.magnitude if self.magnitude else math.inf

    @property
    def verdict(self) -> str:
        if self.record.masked:
            return "mask"
        return "overflows" if self.headroom < 1 else "close" if self.headroom < 4 else ""


def _factor(headroom: float) -> str:
    return ">1000×" if headroom >= 999.5 else f"{headroom:.3g}×"


class Float16Risk:
    """Float tensors by the largest magnitude that each has had. Masks, huge by design, go last."""

    headers = ("TENSOR", "OPERATOR", "TYPE", ">PEAK", ">HEADROOM", ">STEP", "RISK")

    def __init__(self) -> None:
        self._peaks: dict[str, _Peak] = {}

    def __len__(self) -> int:
        return len(self._peaks)

    def add(self, record: Record) -> None:
        if record.stats and "float" in record.dtype:
            magnitude = math.inf if record.stats.inf_count else record.stats.magnitude
            peak = self._peaks.get(record.tensor_name)
            if peak is None or magnitude > peak.magnitude:
                self._peaks[record.tensor_name] = _Peak(record, magnitude)

    def rows(self, most: int | None = None) -> Iterable[Sequence[str]]:
        for peak in self._ranked()[:most]:
            record = peak.record
            yield [
                *(wording.label(record), record.op_type, wording.type_text(record)),
                *(number_text(peak.magnitude), _factor(peak.headroom), str(record.step)),
                peak.verdict,
            ]

    def data(self) -> Iterable[dict[str, Any]]:
        for peak in self._ranked():
            names = ("op_name", "op_type", "tensor_name", "dtype", "masked", "step", "request_ids")
            facts = {name: getattr(peak.record, name) for name in names}
            yield {"kind": "fp16_risk", **facts, "peak": peak.magnitude, "headroom": peak.headroom}

    def _ranked(self) -> list[_Peak]:
        return sorted(self._peaks.values(), key=lambda peak: (peak.record.masked, peak.headroom))
