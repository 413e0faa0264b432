"""Overflow records: which operator is to blame, why, and its tensors."""

import contextlib
from collections.abc import Sequence
from typing import cast

import ml_dtypes
import numpy as np

from gerund.drivers.guard import is_alarming
from gerund.graph import Array, Node, Value
from gerund.graph.dtypes import dtype_name
from gerund.graph.expansions import written_type
from gerund.runtime.debug.readout import Replay, holding, rounded
from gerund.runtime.debug.scope import Site
from gerund.runtime.debug.statistics import measure
from gerund.wire.records import INPUT, Record, Stats

# Larger weights are described but not copied into reports: the model has them.
_LARGEST_WEIGHT = 1 << 20


def source_record(kind: str, name: str, array: Array) -> Record:
    """The record of a request's input or of a variable."""
    record = Record("tensor", op_name=name, op_type=kind, tensor_name=name, io="input")
    return holding(record, array)


def bad_source(kind: str, name: str, array: Array) -> Record:
    # A copy, since the caller may reuse the array before the record is sent.
    record = source_record(kind, name, array.copy())
    what = "the request's input" if kind == INPUT else "the variable"
    message = f"{what} {name!r} held {_counts(record)} before any operator ran"
    return _overflow(record, kind.lower(), message)


class Findings:
    """Writes up what a search found in one call. With no `replay` there are no tensors."""

    def __init__(self, replay: Replay | None) -> None:
        self._replay = replay

    def made(self, node: Node, value: Value, wide: Array, spoilt: Sequence[Value]) -> Record:
        """The node's result is not finite; `spoilt` are its operands that were not either."""
        record = self._output(node, value, wide)
        made = f"{node} made {_counts(record)}"
        if spoilt:
            return _overflow(record, "constant", f"{made}: it reads them from {spoilt[0].name!r}")
        operands = [operand.stats for operand in record.inputs if operand.stats]
        finite = not any(stats.inf_count for stats in operands)
        message = f"{made} from {'finite inputs' if finite else 'inputs without NaN'}"
        if node.op_type in ("Cast", "CastLike") and operands:
            message += f": {_beyond(operands[0].magnitude, value)}"
        elif node.op_type.endswith("Softmax") and not finite:
            message += ": a whole row is masked with -inf"
        return _overflow(record, "nan" if cast(Stats, record.stats).nan_count else "inf", message)

    def rounding(self, node: Node, value: Value, wide: Array, stored: Value) -> Record:
        """The node's result is finite, but too large for the type in which `stored` is stored."""
        record = self._output(node, value, rounded(wide, value))
        message = f"{node} made {_counts(record)} from finite inputs: "
        message += _beyond(measure(wide).magnitude, value)
        if stored is not value:
            message += f", and is rounded where {stored.name!r} is stored"
        return _overflow(record, "inf", message)

    def fault(self, node: Node, reason: str) -> Record:
        return _overflow(self._operator(node), "fault", reason)

    def unexplained(self, suspects: Sequence[Node], task: str, fault: str) -> Record:
        """The operators, computed one by one, do not show what their task showed."""
        node = next((n for n in suspects if n.name == task), suspects[-1] if suspects else None)
        record = self._operator(node) if node else Record("", op_name=task, op_type="Task")
        if fault:
            return _overflow(record, "fault", fault)
        shown = self._stored_output(suspects)
        if node and shown:
            shown.op_name, shown.op_type, shown.inputs = node.name, record.op_type, record.inputs
            shown.module, shown.source = node.provenance
        return _overflow(
            shown or record,
            "kernel",
            f"the task for {node or repr(task)} met NaN or Inf, though its operators stay finite "
            "when computed one by one: a partial result of the kernel overflowed",
        )

    def _stored_output(self, nodes: Sequence[Node]) -> Record | None:
        if replay := self._replay:
            for site in (site for node in nodes for site in replay.scope.sites(node, "output")):
                with contextlib.suppress(KeyError):
                    if is_alarming(replay.array(site.value), site.value):
                        return replay.record(site)
        return None

    def _output(self, node: Node, value: Value, array: Array) -> Record:
        replay = cast(Replay, self._replay)
        record = replay.record(Site(node, "output", node.outputs.index(value), value), array)
        record.inputs = self._inputs(node)
        return record

    def _operator(self, node: Node) -> Record:
        """A record of a node whose output cannot be had."""
        record = Record("", op_name=node.name, op_type=written_type(node), io="output")
        record.module, record.source = node.provenance
        if output := next(filter(None, node.outputs), None):
            record.tensor_name, record.dtype = output.name, dtype_name(output.dtype)
        if self._replay:
            record.task_id, record.stream_id = self._replay.capture.place(node.name)
            record.iteration, record.inputs = self._replay.capture.run.iteration, self._inputs(node)
        return record

    def _inputs(self, node: Node) -> list[Record]:
        replay = cast(Replay, self._replay)
        records = []
        for site in replay.scope.sites(node, "input"):
            # After a fault, some were never computed.
            with contextlib.suppress(KeyError):
                records.append(record := replay.record(site))
                if site.value.constant is not None and site.value.constant.nbytes > _LARGEST_WEIGHT:
                    record.array = None
        return records


def _overflow(record: Record, cause: str, message: str) -> Record:
    if record.iteration:
        message += f" (iteration {', '.join(map(str, record.iteration))})"
    record.kind, record.cause, record.message = "overflow", cause, message
    return record


def _counts(record: Record) -> str:
    stats = cast(Stats, record.stats)
    kinds = ((stats.nan_count, "NaN"), (stats.inf_count, "Inf"))
    counts = " and ".join(f"{count:,} {kind}" for count, kind in kinds if count)
    return f"{counts} in {int(np.prod(record.shape)):,} elements"


def _beyond(magnitude: float, value: Value) -> str:
    largest = float(ml_dtypes.finfo(value.dtype).max)  # type: ignore[no-untyped-call]
    return f"its result reaches {magnitude:.6g}, beyond {value.dtype}'s {largest:.6g}"
