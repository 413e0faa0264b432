"""Showing a model's description and plan."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gerund_client.cli.app import App
from gerund_client.cli.text import bytes_text, counted, shape_text

Data = Mapping[str, Any]


def show_signature(app: App, inputs: Sequence[Data], outputs: Sequence[Data]) -> None:
    app.table(
        ["TENSOR", "NAME", "TYPE", "SHAPE"],
        (
            ["optional " * s["optional"] + role, s["name"], s["dtype"], shape_text(s["shape"])]
            for role, specs in (("input", inputs), ("output", outputs))
            for s in specs
        ),
    )


def show_classes(app: App, classes: Mapping[str, Sequence[int | str]]) -> None:
    """Which class each column of an output of probabilities stands for."""
    for output, labels in classes.items():
        app.say()
        app.facts({f"Classes of {output}": ", ".join(map(repr, labels))})


def show_operators(app: App, nodes: Sequence[Data]) -> None:
    """How many of the model's operators run in each way, and how many of those were fused."""
    counts: Counter[tuple[str, str]] = Counter()
    fused: Counter[tuple[str, str]] = Counter()
    for node in nodes:
        keys = [(op_type, node["runs"]) for op_type in node["operators"]]
        counts.update(keys)
        fused.update(keys if len(keys) > 1 else [])
    app.table(
        ["OPERATOR", "RUNS AS", ">COUNT", ">FUSED"],
        ([*key, counts[key], fused[key] or "-"] for key in sorted(counts)),
    )


def show_nodes(app: App, nodes: Sequence[Data]) -> None:
    app.table(
        ["NODE", "RUNS AS", "KERNEL", "OPERATORS"],
        ([n["name"], n["runs"], n["kernel"] or "-", " ".join(n["operators"])] for n in nodes),
    )


def show_plan(app: App, plan: Data, prefix: str = "") -> None:
    if "devices" in plan:
        _show_devices(app, plan["devices"])
    for number, segment in enumerate(plan["segments"], start=1):
        title = f"Segment {prefix}{number}"
        app.say()
        if segment["kind"] == "planned":
            _show_segment(app, title, segment)
        elif segment["kind"] == "unplanned":
            operators = counted(segment["nodes"], "operator")
            app.say(f"{title}: {operators}, planned when a request reaches it", bold=True)
        else:
            node = f"{segment['op_type']} {segment['name']}"
            app.say(f"{title}: {node}, whose result's shape depends on data", bold=True)
            for branch, subgraph in enumerate(segment["subgraphs"], start=1):
                show_plan(app, subgraph, f"{prefix}{number}.{branch}.")


def _show_devices(app: App, devices: Sequence[Data]) -> None:
    rows = [
        (
            device["rank"],
            device["threads"],
            bytes_text(device["weight_bytes"]),
            bytes_text(device["arena_bytes"]),
            ", ".join(f"{count} {kind}" for kind, count in device["collectives"].items()),
        )
        for device in devices
    ]
    app.say()
    app.table(("Rank", "Threads", "Weights", "Arena", "Collectives"), rows)
    app.say("The tasks below are rank 0's.")


def _show_segment(app: App, title: str, segment: Data) -> None:
    app.say(
        f"{title}: {counted(len(segment['tasks']), 'task')}, "
        f"{counted(segment['streams'], 'stream')}, {counted(segment['events'], 'event')}",
        bold=True,
    )
    shapes = (f"{name} {shape_text(shape)}" for name, shape in segment["shapes"].items())
    live = bytes_text(segment["peak_live_bytes"])
    app.facts(
        {
            "Shapes": ", ".join(shapes) or None,
            "Arena": f"{bytes_text(segment['arena_bytes'])} (at most {live} alive at once)",
        }
    )
    app.table(
        [">TASK", ">STREAM", "DOES", "NAME", "WRITES", ">SIZE", ">OFFSET"],
        (row for task in segment["tasks"] for row in _task_rows(task)),
    )


def _task_rows(task: Data) -> Iterator[list[object]]:
    """A row for each tensor that the task writes. One outside the arena has no offset."""
    kind = task["kind"].replace("_", " ")
    action = task.get("kernel") or f"{kind} {task.get('event', task.get('op_type', ''))}"
    head = [task["id"], task["stream"], action, task["name"]]
    if not task["writes"]:
        yield head
    for buffer in task["writes"]:
        offset = buffer["offset"] if buffer["place"] == "arena" else "-"
        tensor = buffer["dtype"] + shape_text(buffer["shape"])
        yield [*head, tensor, bytes_text(buffer["bytes"]), offset]
        head = [""] * len(head)
