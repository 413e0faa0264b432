"""What a subscriber asks for."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from gerund.errors import Code, GerundError

MODES = ("input", "output", "all")
DATA = ("stats", "tensor")
PATTERN_FIELDS = ("ops", "types", "tensors", "modules")
MOST_PATTERNS = 4096
LONGEST_PATTERN = 4096
MOST_BINS = 4096


class Steps:
    """Step numbers and inclusive ranges, written as `0|5|10-20`."""

    def __init__(self, text: str) -> None:
        self._ranges = []
        for part in text.split("|", MOST_PATTERNS):
            found = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", part)
            if not found or int(found[1]) > int(found[2] or found[1]):
                raise _invalid(
                    f"steps must be numbers or rising ranges such as '0|5|10-20', not {part!r:.60}"
                )
            self._ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
        self.last = max(span[-1] for span in self._ranges)

    def __contains__(self, step: int) -> bool:
        return any(step in span for span in self._ranges)


@dataclass(frozen=True, slots=True)
class Selection:
    """A tensor is selected if any of `ops`, `types`, `tensors` and `modules` matches it.

    With none of them, it is every value that a task writes to memory.
    """

    ops: Sequence[str] = ()
    types: Sequence[str] = ()
    tensors: Sequence[str] = ()
    mode: str = "output"
    data: str = "stats"
    steps: str | None = None
    # The number of the next step, for a subscriber that carries on after a break.
    first_step: int = 0
    # One step in this many.
    every: int = 1
    # The number of bins; 0 for no histogram.
    histogram: int = 0
    # Also the scratch memory of the selected operators' tasks.
    buffers: bool = False
    lossless: bool = False
    # Overflow records only.
    overflow: bool = False
    # The time that each task took, in place of tensors.
    profile: bool = False
    # A smaller queue than the daemon's limit.
    queue_bytes: int | None = None
    # A module stands for all the operators in it, and in the modules inside it.
    modules: Sequence[str] = ()
    # The most steps a second, after a burst of a few.
    rate: float | None = None
    # A request whose id starts with this is exempt from `rate`, and from the budget of time.
    exempt: str | None = None

    def __post_init__(self) -> None:
        for name in PATTERN_FIELDS:
            object.__setattr__(self, name, _patterns(name, getattr(self, name)))
        for name, choices in (("mode", MODES), ("data", DATA)):
            if (value := getattr(self, name)) not in choices:
                raise _invalid(f"{name} must be one of {', '.join(choices)}, not {value!r:.60}")
        _check_number("first_step", self.first_step, 0, 2**62)
        _check_number("every", self.every, 1, 2**62)
        _check_number("histogram", self.histogram, 0, MOST_BINS)
        if self.queue_bytes is not None:
            _check_number("queue_bytes", self.queue_bytes, 1, 2**62)
        for name in ("buffers", "lossless", "overflow", "profile"):
            if not isinstance(getattr(self, name), bool):
                raise _invalid(f"{name} must be true or false, not {getattr(self, name)!r:.60}")
        if self.steps is not None:
            if not isinstance(self.steps, str):
                raise _invalid(
                    f"steps must be a string such as '0|5|10-20', not {self.steps!r:.60}"
                )
            Steps(self.steps)
        rate = self.rate
        if rate is not None and not (type(rate) in (int, float) and 0 < rate < math.inf):
            raise _invalid(f"rate must be a number above 0, not {rate!r:.60}")
        if self.exempt is not None and not (isinstance(self.exempt, str) and self.exempt):
            raise _invalid(f"exempt must be the start of a request's id, not {self.exempt!r:.60}")
        if self.overflow and self.profile:
            raise _invalid("overflow and profile need a subscription each")

    @property
    def has_patterns(self) -> bool:
        return bool(self.ops or self.types or self.tensors or self.modules)

    def exempts(self, request_ids: Sequence[str]) -> bool:
        return self.exempt is not None and any(i.startswith(self.exempt) for i in request_ids)

    def to_wire(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_wire(cls, message: Mapping[str, Any]) -> Self:
        known = (field.name for field in fields(cls))
        return cls(**{name: message[name] for name in known if message.get(name) is not None})


def _patterns(name: str, given: object) -> tuple[str, ...]:
    patterns = (given,) if isinstance(given, str) else given or ()
    if not isinstance(patterns, list | tuple | set) or not all(
        isinstance(pattern, str) for pattern in patterns
    ):
        raise _invalid(f"{name} must be a list of strings, not {given!r:.60}")
    if len(patterns) > MOST_PATTERNS or any(len(p) > LONGEST_PATTERN for p in patterns):
        raise _invalid(
            f"{name} takes at most {MOST_PATTERNS} patterns of {LONGEST_PATTERN} characters; "
            f"got {len(patterns)}, the longest with {max(map(len, patterns))}"
        )
    return tuple(patterns)


def _check_number(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        limit = f"from {least} to {most}" if most < 2**62 else f"of at least {least}"
        raise _invalid(f"{name} must be a whole number {limit}, not {value!r:.60}")


def _invalid(message: str) -> GerundError:
    return GerundError(Code.INVALID_ARGUMENT, message)
