"""Conditions on a tensor's statistics, such as `max > 1000 or nan_count > 0`. Never run as code."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from gerund.errors import Code, GerundError
from gerund.wire.records import Record

STATISTICS = ("min", "max", "absmax", "mean", "std", "rms", "l2", "nan_count", "inf_count")
LONGEST_CONDITION = 1000

_COMPARISONS: Mapping[str, Callable[[float, float], bool]] = MappingProxyType(
    {
        "<": operator.lt,
        "<=": operator.le,
        ">": operator.gt,
        ">=": operator.ge,
        "==": operator.eq,
        "!=": operator.ne,
    }
)
_TERM = re.compile(r"(\w+)\s*([<>]=?|[=!]=)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", re.A)


class _Term(NamedTuple):
    statistic: str
    comparison: str
    bound: float

    def holds(self, values: Mapping[str, float]) -> bool:
        value = values[self.statistic]
        return not math.isnan(value) and _COMPARISONS[self.comparison](value, self.bound)


class Condition:
    """Comparisons of a statistic with a number, joined by `and`, which binds first, and `or`."""

    def __init__(self, text: str) -> None:
        if len(text) > LONGEST_CONDITION:
            raise _invalid(f"a condition has at most {LONGEST_CONDITION} characters: {len(text)}")
        self.text = " ".join(text.split())
        self._alternatives = [
            [_term(term) for term in alternative.split(" and ")]
            for alternative in self.text.split(" or ")
        ]

    def evidence(self, record: Record) -> str | None:
        """The values that make it hold for this tensor, or None if it does not."""
        values = statistics_of(record)
        for terms in self._alternatives:
            if all(term.holds(values) for term in terms):
                names = dict.fromkeys(term.statistic for term in terms)
                return ", ".join(f"{name} {values[name]:.6g}" for name in names)
        return None


def statistics_of(record: Record) -> dict[str, float]:
    """Each of `STATISTICS`. Those that need a finite element are NaN without one."""
    stats = record.stats
    assert stats
    finite = math.prod(record.shape) - stats.nan_count - stats.inf_count
    rms = stats.l2 / math.sqrt(finite) if finite else math.nan
    variance = (rms - stats.mean) * (rms + stats.mean)
    return {
        "min": stats.min,
        "max": stats.max,
        "absmax": stats.magnitude if finite else math.nan,
        "mean": stats.mean,
        "std": 0.0 if variance < 0 else math.sqrt(variance),
        "rms": rms,
        "l2": stats.l2,
        "nan_count": stats.nan_count,
        "inf_count": stats.inf_count,
    }


def _term(text: str) -> _Term:
    if not (found := _TERM.fullmatch(text)):
        raise _invalid(f"{text!r:.80} is no comparison such as 'max > 1000'")
    if found[1] not in STATISTICS:
        raise _invalid(f"{found[1]!r:.80} is no statistic; there are {', '.join(STATISTICS)}")
    return _Term(found[1], found[2], float(found[3]))


def _invalid(message: str) -> GerundError:
    return GerundError(Code.INVALID_ARGUMENT, message)
