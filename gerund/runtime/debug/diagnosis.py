"""Finds the imported operator behind a tripped guard or a fault, by running the request again."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import cast

from gerund.drivers.guard import is_alarming
from gerund.errors import GerundError
from gerund.graph import Array, Node, Value
from gerund.graph.dtypes import HALF_TYPES
from gerund.runtime.api import RunResult
from gerund.runtime.debug.capture import Capture, Recorder
from gerund.runtime.debug.demand import Needs
from gerund.runtime.debug.findings import Findings, bad_source
from gerund.runtime.debug.readout import Replay, is_too_large, rounded
from gerund.runtime.debug.scope import Scope, names_in
from gerund.runtime.debug.watchlist import Watchlist
from gerund.runtime.model import LoadedModel
from gerund.wire.records import INPUT, VARIABLE, Record

# How often the search may step back to an earlier task; each step runs the request again.
_MOST_REPLAYS = 8


@dataclass(frozen=True, slots=True)
class Incident:
    """A run that went wrong, with all that it takes to repeat it."""

    inputs: Mapping[str, Array]
    seed: int
    # As they were before the run.
    variables: Mapping[str, Array]
    # The first task that tripped the guard, or the one that faulted.
    task: str = ""
    fault: str = ""
    # With no task: an output that is not finite.
    output: str = ""
    # Something else went wrong in this run before, and has been explained.
    is_later: bool = False


class _Reached(Exception):
    """Ends a replay once the call in question has been captured."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture


def find_bad_source(scope: Scope, incident: Incident) -> tuple[str, str] | None:
    """The kind and name of an input or variable that held NaN or Inf before anything ran."""
    if incident.fault or incident.is_later:
        return None
    for value in scope.source.inputs:
        array = incident.inputs.get(value.name)
        is_read = value.uses or scope.source.is_output(value)
        if array is not None and is_read and is_alarming(array, value):
            return INPUT, value.name
    for node in (node for runner in scope.runner.family() for node in runner.variables):
        if is_alarming(incident.variables[name := node.attrs["variable"]], node.output):
            return VARIABLE, name
    return None


def diagnose(watchlist: Watchlist, incident: Incident) -> Record:
    """An overflow record with its arrays. The model's variables stay as they are."""
    if source := find_bad_source(watchlist.scope, incident):
        kind, name = source
        return bad_source(
            kind, name, (incident.inputs if kind == INPUT else incident.variables)[name]
        )
    rank = watchlist.model.troubled_rank
    record = replace(_search(watchlist, incident), rank=rank)
    if not (incident.fault or incident.is_later):
        first = _first_beyond_range(watchlist, incident, record.op_name)
        record.message += f"; {spared_by_fusion(first)}" if first else ""
    return record


def spared_by_fusion(value: Value) -> str:
    """Why another command, or another level of optimisation, blames another operator."""
    return (
        f"{value.producer} leaves {value.dtype}'s range first, and would be blamed at -O0, but "
        "here it is fused and its result stays in float32"
    )


def _first_beyond_range(watchlist: Watchlist, incident: Incident, blamed: str) -> Value | None:
    """A hidden value before the blamed operator that would have overflowed had it been stored."""
    scope = watchlist.scope
    values = {
        value: node
        for node in takewhile(lambda node: node.name != blamed, scope.nodes)
        for value in node.outputs
        if value and value.dtype in HALF_TYPES and scope.is_hidden(value) and not value.masked
        if scope.can_compute(node) and value.uses
    }
    nodes, stored = scope.ancestry(values.values())
    needs = Needs(copies={scope.twins[value] for value in stored})
    if not (values and (capture := _capture(watchlist, incident, scope, needs))):
        return None
    replay = Replay(capture)
    for node in (node for node in scope.nodes if node in nodes):
        with contextlib.suppress(GerundError, KeyError):
            for value, result in zip(node.outputs, replay.compute(node), strict=True):
                if value in values and value and result is not None and is_too_large(result, value):
                    return value
    return None


def _search(watchlist: Watchlist, incident: Incident) -> Record:
    scope, suspects = _suspects(watchlist, incident)
    capture = None
    for _ in range(_MOST_REPLAYS):
        nodes, stored = scope.ancestry(suspects)
        if not incident.fault:
            stored.update(v for node in suspects for v in node.outputs if v in scope.twins)
        capture = _capture(
            watchlist, incident, scope, Needs(copies={scope.twins[v] for v in stored})
        )
        if capture is None:
            break
        search = _Search(Replay(capture), [node for node in scope.nodes if node in nodes])
        found = search.for_fault(incident) if incident.fault else search.for_overflow()
        if isinstance(found, Record):
            return found
        if found is None:
            return search.findings.unexplained(suspects, incident.task, incident.fault)
        suspects = [found]
    return Findings(None).unexplained(suspects, incident.task or incident.output, incident.fault)


def explain(
    model: LoadedModel,
    inputs: Mapping[str, Array],
    result: RunResult,
    variables: Mapping[str, Array] | None = None,
) -> Record:
    """Diagnose a run in this process that began with these variables, or else was the first."""
    if variables is None:
        nodes = (node for runner in model.runner.family() for node in runner.variables)
        variables = {node.attrs["variable"]: node.attrs["initial"] for node in nodes}
    watchlist = Watchlist(model)
    watchlist.turn_to(inputs)
    return diagnose(watchlist, Incident(inputs, result.seed, variables, result.tripped[0]))


def _suspects(watchlist: Watchlist, incident: Incident) -> tuple[Scope, list[Node]]:
    """The imported nodes that the task computes."""
    root = watchlist.scope
    if not incident.task:
        return root, _first_bad_producer(watchlist, incident)
    for scope in root.family():
        if task := scope.tasks.get(incident.task):
            names, outputs = names_in(task), _with_followers(scope, task)
            return scope, [
                node
                for node in scope.nodes
                if scope.can_compute(node)
                and (node.name in names or any(_is_own(scope, v, outputs) for v in node.outputs))
            ]
    return root, []


def _first_bad_producer(watchlist: Watchlist, incident: Incident) -> list[Node]:
    """With the guard off, the statistics of every stored value show where to look."""
    root = watchlist.scope
    capture = _capture(watchlist, incident, root, Needs(statistics=set(root.twins.values())))
    for value, twin in root.twins.items():
        if capture and value.producer and capture.is_spoilt(twin):
            return [value.producer]
    node = root.source.outputs[incident.output].producer
    return [node] if node else []


def _is_own(scope: Scope, value: Value | None, lowered: set[Value]) -> bool:
    return value is not None and scope.twins.get(value) in lowered


def _with_followers(scope: Scope, task: Node) -> set[Value]:
    """The task's outputs; for one that a pass made up, the next values with imported names."""
    named = set(scope.twins.values())
    seen: set[Value] = set()
    pending = [value for value in task.outputs if value]
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if value not in named:
                pending += (v for node in value.consumers for v in node.outputs if v)
    return seen


def _capture(
    watchlist: Watchlist, incident: Incident, scope: Scope, needs: Needs
) -> Capture | None:
    """What `needs` asks for, from the first call of the scope that goes wrong."""

    def finished(capture: Capture) -> None:
        if not incident.fault and (not incident.task or incident.task in capture.run.tripped):
            raise _Reached(capture)

    recorder = Recorder({scope.runner: (scope, needs)}, watchlist.programs, finished)
    variables = {name: array.copy() for name, array in incident.variables.items()}
    try:
        watchlist.model.run(
            incident.inputs, seed=incident.seed, probe=recorder, variables=variables
        )
    except _Reached as reached:
        return reached.capture
    except GerundError:
        if incident.fault:
            return next((capture for capture in recorder.open if capture.scope is scope), None)
    return None


class _Search:
    """Computes the suspects and their hidden ancestors one by one, from what the run stored."""

    def __init__(self, replay: Replay, nodes: list[Node]) -> None:
        self._replay, self._scope, self._nodes = replay, replay.scope, nodes
        self.findings = Findings(replay)

    def for_fault(self, incident: Incident) -> Record | None:
        for node in self._nodes:
            try:
                self._replay.compute(node)
            except GerundError:
                return self.findings.fault(node, incident.fault)
            except KeyError:
                # It reads a value that the run never got to store.
                break
        return None

    def for_overflow(self) -> Record | Node | None:
        """The finding, or an earlier node to look at instead, or None if all is finite here."""
        for node in self._nodes:
            with contextlib.suppress(GerundError, KeyError):
                results = self._replay.compute(node)
                for value, result in zip(node.outputs, results, strict=True):
                    if value and result is not None and self._is_bad(value, result):
                        return self._blame(node, value, result)
        return self._stored_bad_producer()

    def _is_bad(self, value: Value, wide: Array) -> bool:
        twin = self._scope.twins.get(value)
        if twin and twin.constant is not None:
            return False
        return is_alarming(rounded(wide, value) if twin else wide, value)

    def _blame(self, node: Node, value: Value, wide: Array) -> Record | Node:
        if not is_alarming(wide, value):
            return self.findings.rounding(*self._first_too_large(node, value, wide), stored=value)
        operands = [operand for operand in self._scope.operands(node) if operand]
        spoilt = [v for v in operands if is_alarming(self._replay.array(v), v)]
        for operand in spoilt:
            twin = self._scope.twins.get(operand)
            if twin and twin.constant is None and operand.producer not in (None, *self._nodes):
                return cast(Node, operand.producer)
        return self.findings.made(node, value, wide, spoilt)

    def _first_too_large(self, node: Node, value: Value, wide: Array) -> tuple[Node, Value, Array]:
        """Back through a fusion, to the step at which the numbers left the type's range."""
        while True:
            for operand in self._scope.operands(node):
                held = self._replay.hidden.get(operand) if operand else None
                if operand and held is not None and is_too_large(held, operand):
                    node, value, wide = cast(Node, operand.producer), operand, held
                    break
            else:
                return node, value, wide

    def _stored_bad_producer(self) -> Node | None:
        """A suspect may have absorbed a bad value that an earlier task stored without noting it."""
        for node in self._nodes:
            for value in filter(None, self._scope.operands(node)):
                twin = self._scope.twins.get(value)
                array = self._replay.capture.arrays.get(twin) if twin else None
                is_earlier = value.producer not in (None, *self._nodes)
                if is_earlier and array is not None and is_alarming(array, value):
                    return value.producer
        return None
