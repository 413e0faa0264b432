"""Holds a subscriber to its `rate`."""

import math

_BURST = 8
# Keeps the count of ticks finite. No model runs this often.
_HIGHEST_RATE = 1e9


class Pace:
    """Steps are earned at ticks of the shared clock, so those of one rate get the same steps."""

    def __init__(self, rate: float, now: float) -> None:
        self._rate = min(rate, _HIGHEST_RATE)
        self._tick = math.floor(now * self._rate)
        self._steps = _BURST

    def allows_step(self, now: float, ahead: int = 0) -> bool:
        """`ahead` counts the steps of the same run that come before it."""
        tick = math.floor(now * self._rate)
        self._steps, self._tick = min(_BURST, self._steps + tick - self._tick), tick
        return self._steps > ahead

    def pay_for_step(self) -> None:
        self._steps -= 1
