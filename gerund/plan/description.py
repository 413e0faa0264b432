"""A plan as plain data, for `gectl inspect --plan`."""

from typing import Any

from gerund.plan.memory import peak_bytes
from gerund.plan.planner import Plan
from gerund.plan.tasks import (
    ARENA,
    CONSTANT,
    Buffer,
    EventRecord,
    EventWait,
    KernelTask,
    NodeTask,
    Task,
)


def describe_plan(plan: Plan) -> dict[str, Any]:
    return {
        "streams": len({task.stream for task in plan.tasks}),
        "events": sum(isinstance(task, EventRecord) for task in plan.tasks),
        "arena_bytes": int(plan.arena_bytes),
        "peak_live_bytes": peak_bytes(plan.lifetimes),
        "tasks": [_describe_task(index, task) for index, task in enumerate(plan.tasks)],
    }


def _describe_task(task_id: int, task: Task) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "id": task_id,
        "kind": task.kind,
        "name": task.name,
        "stream": task.stream,
        "reads": [_describe_buffer(buffer.settled()) for buffer in task.reads if buffer],
        "writes": [_describe_buffer(buffer.settled()) for buffer in task.writes if buffer],
    }
    if isinstance(task, NodeTask):
        entry["op_type"] = task.node.op_type
    if isinstance(task, KernelTask):
        entry.update(kernel=task.kernel.name, scratch_bytes=int(task.launch.scratch_bytes))
    if isinstance(task, EventRecord | EventWait):
        entry["event"] = task.event
    return entry


def _describe_buffer(buffer: Buffer) -> dict[str, Any]:
    return {
        "name": buffer.name,
        "dtype": buffer.dtype.name,
        "shape": list(buffer.shape),
        "layout": buffer.layout and list(buffer.layout),
        "place": {ARENA: "arena", CONSTANT: "constant"}.get(buffer.slot, "bound"),
        "offset": buffer.offset,
        "bytes": buffer.nbytes,
    }
