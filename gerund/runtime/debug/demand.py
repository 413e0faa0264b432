"""Joins what several watchers want, so that a tensor is captured once for all of them."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gerund.graph import Node, Value
from gerund.graph.provenance import Provenance
from gerund.runtime.debug.matching import Match
from gerund.runtime.debug.scope import Scope, Site
from gerund.wire.selection import Selection


@dataclass(eq=False, slots=True)
class Needs:
    """What to capture from one lowered graph, in its own values."""

    statistics: set[Value] = field(default_factory=set)
    copies: set[Value] = field(default_factory=set)
    # The size of the histogram that goes with a value's statistics.
    bins: dict[Value, int] = field(default_factory=dict)
    # Tasks by name.
    scratch: set[str] = field(default_factory=set)
    timing: bool = False
    # By the imported nodes' names. Worked out once, since every record has one.
    provenances: Mapping[str, Provenance] = field(default_factory=dict)


class Watcher(NamedTuple):
    selection: Selection
    matches: Mapping[Scope, Match]


class Form(NamedTuple):
    """How a watcher wants its records."""

    arrays: bool
    bins: int


Audience = dict[Form, list[Hashable]]


class Stop(NamedTuple):
    """What to do at one imported node when a call's records are read out."""

    node: Node
    recompute: bool
    sites: Mapping[Site, Audience]
    # Values that no later stop reads.
    finished: list[Value]


class Demand:
    """Everything that some watchers want of one scope."""

    def __init__(self, scope: Scope, watchers: Mapping[Hashable, Watcher]) -> None:
        self.needs = Needs(timing=any(w.selection.profile for w in watchers.values()))
        self.needs.provenances = scope.provenances
        # What is wanted of the values that no task stores, in the imported graph's own.
        self.hidden = Needs()
        self.scratch: dict[str, Audience] = {}
        wanted: dict[Node, dict[Site, Audience]] = {}
        hidden: set[Node] = set()
        for key, (selection, matches) in watchers.items():
            form = Form(selection.data == "tensor", selection.histogram)
            sites, scratch = matches.get(scope, ((), ()))
            for name in scratch:
                self.scratch.setdefault(name, {}).setdefault(form, []).append(key)
            for site in sites:
                audience = wanted.setdefault(site.node, {}).setdefault(site, {})
                audience.setdefault(form, []).append(key)
                if twin := scope.twins.get(site.value):
                    _add(self.needs, twin, form)
                elif site.value.producer:
                    _add(self.hidden, site.value, form)
                    hidden.add(site.value.producer)
        recomputed, stored = scope.ancestry(hidden)
        self.needs.copies.update(scope.twins[value] for value in stored)
        self.needs.scratch.update(self.scratch)
        self.stops = [
            Stop(node, node in recomputed, _inputs_first(wanted.get(node, {})), [])
            for node in scope.nodes
            if node in recomputed or node in wanted
        ]
        last = {value: stop for stop in self.stops for value in _touched(scope, stop)}
        for value, stop in last.items():
            if scope.is_hidden(value):
                stop.finished.append(value)


def _add(needs: Needs, value: Value, form: Form) -> None:
    needs.statistics.add(value)
    # A histogram of a second size is made from a copy.
    if form.arrays or (form.bins and form.bins != needs.bins.setdefault(value, form.bins)):
        needs.copies.add(value)


def _inputs_first(sites: Mapping[Site, Audience]) -> dict[Site, Audience]:
    return {site: sites[site] for site in sorted(sites, key=lambda s: (s.io, s.position))}


def _touched(scope: Scope, stop: Stop) -> Iterable[Value]:
    return filter(None, (*scope.operands(stop.node), *stop.node.outputs))
