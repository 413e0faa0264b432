"""For `gectl dump --fp16-risk`: how near each tensor has come to float16's limits."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gerund.wire.records import Record, Stats
from gerund_client.cli.debug import wording
from gerund_client.cli.text import number_text

_LARGEST = 65504.0
# Below the first, float16 loses digits; below the second, it rounds to 0.
_SMALLEST_NORMAL, _VANISHING = 2.0**-14, 2.0**-25
# Exporters write masks with -inf, a type's lowest number, -1e9 or -1e4.
_MASKED_BELOW = -5000.0
# Their positive results are variances and norms, which something is about to divide by.
_SUMS = ("Add", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare")
_RISKS = ("overflows", "underflows", "close", "subnormal", "", "mask")


def peak_of(record: Record) -> float:
    """The largest magnitude, of which a mask counts only its positive side."""
    stats = record.stats
    assert stats
    if _is_mask(record, stats):
        return max(0.0, stats.max)
    return math.inf if stats.inf_count else stats.magnitude


def _is_mask(record: Record, stats: Stats) -> bool:
    # A position bias takes the same way into a Softmax as a mask, so its numbers must tell.
    return record.masked and (stats.inf_count > 0 or stats.min < _MASKED_BELOW)


def headroom_of(peak: float) -> float:
    return _LARGEST / peak if peak else math.inf


@dataclass(slots=True)
class _Range:
    # Of the step with the peak.
    record: Record
    peak: float = -1.0
    # The smallest size that the tensor has had, unless that was 0.
    trough: float = math.inf
    is_mask: bool = False

    def add(self, record: Record, stats: Stats) -> None:
        peak = peak_of(record)
        if _is_mask(record, stats):
            self.is_mask = True
        elif stats.l2:
            root_mean_square = stats.l2 / math.sqrt(math.prod(record.shape))
            is_divisor = record.op_type in _SUMS and stats.min > 0
            self.trough = min(self.trough, stats.min if is_divisor else root_mean_square)
        if peak > self.peak:
            self.record, self.peak = record, peak

    @property
    def headroom(self) -> float:
        return headroom_of(self.peak)

    @property
    def risk(self) -> str:
        holds = (
            *(self.headroom < 1, self.trough < _VANISHING),
            *(self.headroom < 4, self.trough < _SMALLEST_NORMAL, not self.is_mask, True),
        )
        return _RISKS[holds.index(True)]


def headroom_text(headroom: float) -> str:
    return ">1000×" if headroom >= 999.5 else f"{headroom:.3g}×"


class Float16Risk:
    """Float tensors, the riskiest first. Masks, which are huge by design, go last."""

    headers = ("TENSOR", "OPERATOR", "TYPE", ">PEAK", ">HEADROOM", ">TROUGH", ">STEP", "RISK")

    def __init__(self) -> None:
        self._ranges: dict[str, _Range] = {}

    def __len__(self) -> int:
        return len(self._ranges)

    def add(self, record: Record) -> None:
        if record.stats and "float" in record.dtype:
            self._ranges.setdefault(record.tensor_name, _Range(record)).add(record, record.stats)

    def rows(self, *, peaks: bool = False) -> Iterable[Sequence[str]]:
        for place, seen in enumerate(self._ranked()):
            record, trough = seen.record, seen.trough if seen.trough < math.inf else None
            yield [
                *(wording.label(record), record.op_type, wording.type_text(record)),
                *(number_text(seen.peak), headroom_text(seen.headroom), number_text(trough)),
                str(record.step),
                seen.risk + " first" * (place == 0 and seen.risk == "overflows"),
            ]

    def data(self) -> Iterable[dict[str, Any]]:
        names = (
            "op_name", "op_type", "module", "source", "tensor_name", "dtype", "step", "request_ids",
        )  # fmt: skip
        for seen in self._ranked():
            facts = {name: getattr(seen.record, name) for name in names}
            facts |= {name: getattr(seen, name) for name in ("peak", "headroom", "trough", "risk")}
            yield {"kind": "fp16_risk", **facts, "masked": seen.is_mask}

    def _ranked(self) -> list[_Range]:
        """Those that overflow keep the graph's order: the first is the one that -O0 would blame."""
        return sorted(
            self._ranges.values(), key=lambda r: (_RISKS.index(r.risk), max(1, r.headroom))
        )
