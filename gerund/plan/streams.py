"""Puts independent tasks on separate streams, with only the events that nothing else implies."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Schedule:
    """Lists with one entry per task."""

    streams: list[int]
    # The tasks on other streams that it waits for.
    waits: list[list[int]]
    # The last task that might start before it has finished; at least the task itself.
    horizons: list[int]


def schedule(dependencies: Sequence[Collection[int]], stream_count: int) -> Schedule:
    """`dependencies[task]` are earlier tasks that must finish before it starts."""
    tasks = range(len(dependencies))
    if stream_count == 1:
        return Schedule([0] * len(tasks), [[] for _ in tasks], list(tasks))
    streams: list[int] = []
    waits: list[list[int]] = []
    # clocks[task][stream] is the last task of that stream known to have finished with `task`.
    clocks: list[list[int]] = []
    queues: list[list[int]] = [[] for _ in range(stream_count)]
    for task, earlier in enumerate(dependencies):
        stream = _choose_stream(queues, earlier, clocks)
        clock = clocks[queues[stream][-1]] if queues[stream] else [-1] * stream_count
        waits.append([])
        # Latest first, since a later task's event may imply an earlier one's, never the reverse.
        for other in sorted(earlier, reverse=True):
            if clock[streams[other]] < other:
                waits[task].append(other)
                clock = list(map(max, clock, clocks[other]))
        clocks.append([*clock[:stream], task, *clock[stream + 1 :]])
        streams.append(stream)
        queues[stream].append(task)

    def horizon(task: int) -> int:
        last = task
        for queue in queues:
            unordered = bisect_left(queue, task, key=lambda other: clocks[other][streams[task]])
            last = max(last, queue[unordered - 1] if unordered else 0)
        return last

    return Schedule(streams, waits, [horizon(task) for task in tasks])


def _choose_stream(
    queues: list[list[int]], earlier: Collection[int], clocks: list[list[int]]
) -> int:
    def preference(stream: int) -> tuple[int, int]:
        if not queues[stream]:
            return 2, stream
        tail = queues[stream][-1]
        if tail in earlier:
            return 0, stream
        if any(clocks[other][stream] >= tail for other in earlier):
            return 1, stream
        return 3, tail

    return min(range(len(queues)), key=preference)
