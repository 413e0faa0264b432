"""Lets a few tiles of one phase share each of many turns, which must follow each other.

Members claim the parts of a turn, their own first, so that a part's weights stay in one core's
cache. They wait only for parts that somebody is computing: a member that starts late, or only
when the others have finished, holds nobody up.
"""

from collections.abc import Iterator

from gerund.drivers.cpu.dsl import Code, Pointer, Val
from gerund.drivers.cpu.scheduler import LINE
from gerund.graph.dtypes import INT32, INT64

# A part takes microseconds. After this many looks, its thread has probably lost its core.
_PATIENT_LOOKS = 4096


def team_words(members: int) -> int:
    """The int64 words that a team shares, which must be zero at first."""
    return (members + 1) * LINE


def shared_turns(
    k: Code, words: Pointer, member: Val, members: Val, turns: Val
) -> Iterator[tuple[Val, Val]]:
    """A run-time loop over the (turn, part) pairs that fall to this member."""
    finished, is_shared = words, members > 1
    current = k.variable(0)
    with k.loop(lambda: current.value < turns):
        turn = current.value
        for distance in k.range(members):
            part = (member + distance) % members
            # The first turn of this part that nobody has claimed.
            unclaimed = words + (part + 1) * LINE
            is_mine = k.variable((~is_shared).to(INT64))
            with k.when(is_shared & (unclaimed.atomic_load() == turn)):
                is_mine.value = (unclaimed.atomic("max", turn + 1) == turn).to(INT64)
            with k.when(is_mine.value != 0):
                yield turn, part
                with k.when(is_shared):
                    finished.atomic("add", 1)
        current.value = turn + 1
        with k.when(is_shared):
            looks = k.variable(0)
            with k.loop(lambda: finished.atomic_load() < current.value * members):
                k.pause()
                looks.value += 1
                with k.when(looks.value > _PATIENT_LOOKS, likely=False):
                    k.call("sched_yield", INT32, 1)
            current.value = finished.atomic_load() // members
