"""What a driver's `Program` may offer besides, to make the passes of a loop cheap."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from gerund.graph import Array


@runtime_checkable
class StackedProgram(Protocol):
    @property
    def takes_stacks(self) -> bool:
        """Whether this one can be launched so. It then needs no seed."""

    def launch_stacks(
        self, stacks: Sequence[Array], count: int, going: Array | None
    ) -> tuple[int, Sequence[int]]:
        """Launch `count` times, with the next row of each stack, or its only row, as the slots.

        Stops after a launch that leaves its row of `going` false. Returns the number of launches,
        and the positions where the guard tripped in any.
        """
