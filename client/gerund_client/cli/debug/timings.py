"""Sums up the task times of several steps, and lays them out as a trace."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gerund.graph.provenance import enclosing_modules
from gerund.wire.records import Record, TaskTime


@dataclass(frozen=True, slots=True)
class TaskCost:
    op_name: str
    op_type: str
    kernel: str
    operators: Sequence[str]
    # Per step: how often it ran, which is more than once in a loop, and the mean time.
    calls: float
    seconds: float
    module: str
    source: str


@dataclass(frozen=True, slots=True)
class ModuleCost:
    """With that of the modules inside it."""

    module: str
    tasks: int
    seconds: float


@dataclass(frozen=True, slots=True)
class TypeCost:
    op_type: str
    tasks: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Profile:
    """Dearest first. A fused task counts under the type and module of its main operator."""

    steps: int
    # The mean time of a step, and the part of it that tasks took.
    seconds: float
    task_seconds: float
    types: Sequence[TypeCost]
    tasks: Sequence[TaskCost]
    modules: Sequence[ModuleCost]


def summarise(steps: Sequence[Record]) -> Profile:
    runs: dict[tuple[str, str], list[TaskTime]] = {}
    for step in steps:
        for task in step.tasks:
            runs.setdefault((task.op_name, task.kernel), []).append(task)
    tasks = [
        TaskCost(
            *(times[0].op_name, times[0].op_type, times[0].kernel, times[0].operators),
            calls=len(times) / len(steps),
            seconds=sum(time.end - time.start for time in times) / len(steps),
            module=times[0].module,
            source=times[0].source,
        )
        for times in runs.values()
    ]
    by_type: dict[str, list[float]] = {}
    by_module: dict[str, list[float]] = {}
    for cost in tasks:
        for module in enclosing_modules(cost.module):
            by_module.setdefault(module, []).append(cost.seconds)
        by_type.setdefault(cost.op_type, []).append(cost.seconds)
    types = [TypeCost(name, len(seconds), sum(seconds)) for name, seconds in by_type.items()]
    modules = [ModuleCost(name, len(seconds), sum(seconds)) for name, seconds in by_module.items()]
    return Profile(
        len(steps),
        statistics.fmean(step.seconds for step in steps),
        sum(cost.seconds for cost in tasks),
        sorted(types, key=lambda cost: -cost.seconds),
        sorted(tasks, key=lambda cost: -cost.seconds),
        sorted(modules, key=lambda cost: (-cost.seconds, cost.module)),
    )


def trace(model: str, steps: Sequence[Record]) -> dict[str, Any]:
    """In the Trace Event Format, for Perfetto: a track of steps, and one for each stream."""
    return {"displayTimeUnit": "ms", "traceEvents": list(_events(model, steps))}


def _events(model: str, steps: Sequence[Record]) -> Iterator[dict[str, Any]]:
    def named(kind: str, track: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": 1, "tid": track, "args": {"name": name}}

    def span(track: int, name: str, start: float, end: float, **more: Any) -> dict[str, Any]:
        # Whole nanoseconds, so that a task which ends as the next begins does not overlap it.
        begin, stop = round(start * 1e9), round(end * 1e9)
        times = {"ts": begin / 1e3, "dur": (stop - begin) / 1e3}
        return {"ph": "X", "name": name, "pid": 1, "tid": track, **times, **more}

    yield named("process_name", 1, model)
    yield named("thread_name", 1, "steps")
    for stream in sorted({task.stream_id for step in steps for task in step.tasks}):
        yield named("thread_name", 2 + stream, f"stream {stream}")
    for step in steps:
        began = step.time - steps[0].time
        requests = {"request_ids": step.request_ids}
        yield span(1, f"step {step.step}", began, began + step.seconds, cat="step", args=requests)
        for task in step.tasks:
            facts = {"task_id": task.task_id, "kernel": task.kernel, "operators": task.operators}
            facts |= {"module": task.module, "source": task.source}
            start, end = began + task.start, began + task.end
            yield span(2 + task.stream_id, task.op_name, start, end, cat=task.op_type, args=facts)
