"""How much of the worker's time a subscriber may take before it gets fewer steps."""

from dataclasses import dataclass

# Of the time that is not spent looking, for all subscribers together.
_SHARE = 0.2
# What a subscriber may save up, and starts with.
_MOST_SECONDS = 0.5
_FREE_STEPS = 4
# A model that waits longer than this for a request is idle, and has all that time to spare.
_IDLE_AFTER = 0.05
# Rough costs that the worker's clock does not show: the copies inside the run, and what the
# daemon and the reader spend on the same cores.
_SECONDS_PER_CAPTURED_BYTE = 0.4e-9
_SECONDS_PER_SENT_BYTE = 2e-9
_SECONDS_PER_RECORD = 20e-6


def earnings(running: float, waiting: float) -> float:
    """For a run of that many seconds, and the wait before it."""
    return _SHARE * (running + min(waiting, _IDLE_AFTER)) + max(0.0, waiting - _IDLE_AFTER)


def cost(seconds: float, captured_bytes: int, sent_bytes: int, records: int) -> float:
    """Of a step whose records took the worker that long."""
    copying = captured_bytes * _SECONDS_PER_CAPTURED_BYTE + sent_bytes * _SECONDS_PER_SENT_BYTE
    return seconds + copying + records * _SECONDS_PER_RECORD


@dataclass(slots=True)
class Budget:
    """It may be overdrawn by one step."""

    _seconds: float = _MOST_SECONDS
    _steps: int = 0

    def allows_step(self, ahead: int = 0) -> bool:
        """`ahead` counts the steps of the same run that come before it."""
        return self._steps + ahead < _FREE_STEPS or self._seconds > 0

    def earn(self, seconds: float) -> None:
        self._seconds = min(_MOST_SECONDS, self._seconds + seconds)

    def pay_for_step(self, seconds: float) -> None:
        self._steps += 1
        self._seconds -= seconds
        if self._steps <= _FREE_STEPS:
            self._seconds = max(self._seconds, -seconds)
