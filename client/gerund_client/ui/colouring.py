"""A figure for each box of a level, and its place on a scale of colours."""

import math
from collections.abc import Iterable, Mapping, Sequence

from gerund.wire.codec import Fields
from gerund.wire.records import Record, TaskTime
from gerund_client.cli.debug.comparing import Comparison
from gerund_client.cli.debug.float16_risk import headroom_of, headroom_text, peak_of
from gerund_client.cli.text import duration_text, number_text
from gerund_client.ui.folding import operators_in
from gerund_client.ui.levels import Level

BY_STATISTICS = ("magnitude", "headroom", "nan")
# Headroom beyond this is all one colour.
_AMPLE = 1e4
_MOST_DECADES = 6


def by_statistics(level: Level, colour: str, statistics: Mapping[str, Record]) -> Fields:
    measured = {}
    for box, child in level.children.items():
        records = (statistics.get(tensor.name) for tensor in level.tensors_of(child))
        if floats := [r for r in records if r and r.stats and "float" in r.dtype]:
            measured[box] = floats
    alarms = {box: alarm for box, records in measured.items() if (alarm := _alarm(records))}
    peaks = {box: max(map(peak_of, measured[box])) for box in measured.keys() - alarms.keys()}
    if colour == "nan":
        scale = _scale("", "", "", "NaN or Inf", {box: _shade("finite", 0) for box in peaks})
    elif colour == "headroom":
        shades = {box: _of_headroom(headroom_of(peak)) for box, peak in peaks.items()}
        scale = _scale("Float16 headroom", f"{_AMPLE:,.0f}×", "1×", "overflows", shades)
    else:
        low, high = _decades(peaks.values())
        shades = {
            box: _shade(number_text(abs(p)), _between(p, low, high)) for box, p in peaks.items()
        }
        scale = _scale("Largest magnitude", f"{low:g}", f"{high:g}", "NaN or Inf", shades)
    scale["shades"] |= {box: _shade(alarm, None) for box, alarm in alarms.items()}
    return scale


def by_time(level: Level, tasks: Sequence[TaskTime]) -> Fields:
    """Fused operators each show their task's time. It counts in the fold of the main one."""
    atlas, spent = level.atlas, dict[str, float]()
    for task in tasks:
        spent[task.op_name] = spent.get(task.op_name, 0) + task.end - task.start
    mains = {atlas.main_operator(task): spent[task] for task in spent.keys() & atlas.members.keys()}
    seconds = {
        box: spent.get(atlas.operators[child].task or "", 0)
        if isinstance(child, int)
        else sum(mains.get(number, 0) for number in child.operators)
        for box, child in level.children.items()
    }
    most = max(seconds.values(), default=0)
    shades = {box: _shade(duration_text(s), s / most) for box, s in seconds.items() if s}
    return _scale("Time", "0", duration_text(most), "", shades)


def by_error(level: Level, comparison: Comparison) -> Fields:
    errors: dict[str, float] = {}
    for found in comparison.tensors:
        error = math.inf if found.problem and found.diverges else found.relative_l2
        errors[found.op_name] = max(errors.get(found.op_name, 0), error)
    low, high = _decades(errors.values())
    first, shades = comparison.first, {}
    for box, child in level.children.items():
        names = {level.atlas.operators[number].name for number in operators_in(child)}
        if compared := [errors[name] for name in names & errors.keys()]:
            worst = max(compared)
            text = f"{worst:.2e}" if math.isfinite(worst) else "differs"
            is_blamed = first and first.op_name in names
            shades[box] = _shade(text, None if is_blamed else _between(worst, low, high))
    return _scale("Relative L2 error", f"{low:g}", f"{high:g}", "to blame", shades)


def _alarm(records: Sequence[Record]) -> str:
    counts = [(r.stats.nan_count, r.stats.inf_count * (not r.masked)) for r in records if r.stats]
    nans, infinities = map(sum, zip(*counts, strict=True))
    return f"{nans:,} NaN" if nans else f"{infinities:,} Inf" if infinities else ""


def _of_headroom(headroom: float) -> Fields:
    place = 1 - _between(headroom, 1, _AMPLE)
    return _shade(headroom_text(headroom), None if headroom < 1 else place)


def _decades(numbers: Iterable[float]) -> tuple[float, float]:
    """The powers of ten around the largest of them."""
    powers = [math.floor(math.log10(n)) for n in numbers if 1e-300 < n < 1e300] or [0]
    high = max(powers) + 1
    return 10.0 ** max(min(powers), high - _MOST_DECADES), 10.0**high


def _between(number: float, low: float, high: float) -> float:
    """From 0 to 1, by logarithms."""
    return math.log(min(max(number, low), high) / low) / math.log(high / low)


def _shade(text: str, place: float | None) -> Fields:
    """A box with no place on the scale gets the colour of alarm."""
    return {"text": text, "place": None if place is None else round(place, 2)}


def _scale(title: str, low: str, high: str, alarm: str, shades: dict[int, Fields]) -> Fields:
    """The words of the legend, and the shades by box."""
    return {"title": title, "low": low, "high": high, "alarm": alarm, "shades": shades}
