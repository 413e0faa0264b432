"""Tells the tasks that went wrong by themselves from those that were handed NaN or Inf."""

from collections.abc import Sequence

from gerund.graph import Node
from gerund.runtime.debug.capture import Capture, Recorder
from gerund.runtime.debug.demand import Needs
from gerund.runtime.debug.diagnosis import Incident
from gerund.runtime.debug.scope import Scope
from gerund.runtime.debug.watchlist import Watchlist


def find_origins(watchlist: Watchlist, incident: Incident, tripped: Sequence[str]) -> list[str]:
    """The tripped tasks whose inputs were sound. It takes one more run, which copies nothing."""
    undecided: dict[Scope | None, dict[str, Node]] = {}
    needs = {}
    for scope in watchlist.scope.family():
        tasks = undecided[scope] = {n: scope.tasks[n] for n in tripped if n in scope.tasks}
        read = {v for task in tasks.values() for v in task.inputs if v and v.constant is None}
        needs[scope.runner] = scope, Needs(statistics=read)
    origins = set()

    def finished(capture: Capture) -> None:
        # In a loop, the pass in which a task first trips decides.
        tasks = undecided[capture.scope]
        for name in tasks.keys() & capture.run.tripped:
            if not any(value and capture.is_spoilt(value) for value in tasks.pop(name).inputs):
                origins.add(name)

    variables = {name: array.copy() for name, array in incident.variables.items()}
    recorder = Recorder(needs, watchlist.programs, finished)
    watchlist.model.run(incident.inputs, seed=incident.seed, probe=recorder, variables=variables)
    return [name for name in tripped if name in origins]
