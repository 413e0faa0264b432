"""How a loaded model runs, as plain data for `gectl inspect`."""

from collections.abc import Mapping
from typing import Any

from gerund.graph import Node
from gerund.ops import find_operator
from gerund.ops.core.control import is_control_flow
from gerund.plan.description import describe_plan
from gerund.plan.planner import Plan
from gerund.plan.segments import Segment
from gerund.runtime.device import Device, computes
from gerund.runtime.runner import GraphRunner
from gerund.wire.devices import parse_devices


def describe_nodes(root: GraphRunner, device: Device) -> list[dict[str, Any]]:
    """`runs` is native, numpy, reference, view, planned (while planning) or control."""

    def runs(node: Node, stage: Segment | Node) -> str:
        if isinstance(stage, Node):
            if is_control_flow(node):
                return "control"
            if find_operator(node) is None:
                return "reference"
            return "numpy" if computes(node) else "view"
        if node in stage.planned:
            return "planned"
        if not computes(node):
            return "view"
        return "native" if node in device.kernels else "numpy"

    return [
        {
            "name": node.name,
            "op_type": node.op_type,
            "operators": [inner.op_type for inner in (node.body.nodes() if node.body else [node])],
            "runs": runs(node, stage),
            "kernel": device.kernels[node].name if node in device.kernels else None,
        }
        for runner in root.family()
        for stage in runner.stages
        for node in (stage.nodes if isinstance(stage, Segment) else [stage])
    ]


def slow_operators(described: Mapping[str, Any]) -> dict[str, list[str]]:
    """From a model's description: the types of operator that run in Python, by what runs them."""
    places = {"reference": "onnx.reference"}
    # The emulator exists to run everything in numpy.
    if parse_devices(described["device"])[0] != "emulator":
        places["numpy"] = "numpy"
    found: dict[str, set[str]] = {}
    for node in described["kernels"]:
        if node["runs"] in places:
            found.setdefault(places[node["runs"]], set()).update(node["operators"])
    return {place: sorted(found[place]) for place in sorted(found)}


def describe_stages(
    runner: GraphRunner, device: Device, previews: Mapping[Segment, Plan]
) -> dict[str, Any]:
    """`kind` is planned, unplanned (no request has reached it yet) or dynamic (a lone node)."""

    def describe(stage: Segment | Node) -> dict[str, Any]:
        if isinstance(stage, Node):
            inner = [
                runner.subgraphs[graph] for graph in stage.subgraphs if graph in runner.subgraphs
            ]
            return {
                "kind": "dynamic",
                "name": stage.name,
                "op_type": stage.op_type,
                "subgraphs": [describe_stages(child, device, {}) for child in inner],
            }
        ready = device.plans.latest(stage)
        plan = previews.get(stage) or (ready.plan if ready else None)
        if plan is None:
            return {"kind": "unplanned", "nodes": len(stage.nodes)}
        shapes = {value.name: list(plan.buffers[value].settled().shape) for value in stage.inputs}
        return {"kind": "planned", "shapes": shapes, **describe_plan(plan)}

    return {"segments": [describe(stage) for stage in runner.stages]}
