"""Finds the tensors that a selection means."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from gerund.errors import Code, GerundError
from gerund.graph import Node, Value
from gerund.graph.expansions import written_type
from gerund.graph.provenance import enclosing_modules
from gerund.runtime.debug.attention_weights import is_weights_node
from gerund.runtime.debug.scope import Scope, Site
from gerund.runtime.device import computes
from gerund.wire.records import INPUT
from gerund.wire.selection import Selection

_SUGGESTIONS = 5
# difflib is slow, and the model serves nobody meanwhile.
_MOST_COMPARED = 2000


class Match(NamedTuple):
    """What a selection covers in one scope."""

    sites: list[Site]
    # The lowered nodes whose scratch memory it wants, by name.
    scratch: frozenset[str]


def match(root: Scope, selection: Selection, *, strict: bool = True) -> dict[Scope, Match]:
    """Raises for a pattern that matches nothing; without `strict`, only if none matches."""
    scopes = list(root.family())
    sides = ("input", "output") if selection.mode == "all" else (selection.mode,)
    if not selection.has_patterns:
        found = {scope: list(_stored_sites(scope, sides)) for scope in scopes}
    else:
        every = {scope: list(_all_sites(scope, sides)) for scope in scopes}
        nodes = [node for scope in scopes for node in scope.nodes if node.op_type != INPUT]
        ops = _matching("operator", selection.ops, (n.name for n in nodes), strict)
        types = _matching(
            "operator type", selection.types, (t for n in nodes for t in _types(n)), strict
        )
        names = (site.name for sites in every.values() for site in sites)
        tensors = _matching("tensor", selection.tensors, names, strict)
        ops |= _operators_in(selection.modules, nodes, strict)
        if not (ops or types or tensors):
            raise GerundError(Code.NOT_FOUND, "the selection matches nothing in the model")

        def is_selected(site: Site) -> bool:
            node = site.node
            by_operator = node.op_type != INPUT and (
                node.name in ops or not _types(node).isdisjoint(types)
            )
            return by_operator or site.name in tensors

        found = {scope: list(filter(is_selected, sites)) for scope, sites in every.items()}
    return {
        scope: Match(sites, _tasks_of(scope, sites) if selection.buffers else frozenset())
        for scope, sites in found.items()
    }


def _operators_in(patterns: Sequence[str], nodes: Sequence[Node], strict: bool) -> set[str]:
    """The names of the operators inside the modules that match."""
    if not patterns:
        return set()
    around = {node.name: list(enclosing_modules(node.provenance.module)) for node in nodes}
    if strict and not any(around.values()):
        reason = "it has neither PyTorch's export metadata nor node names that are paths"
        raise GerundError(Code.NOT_FOUND, f"the model names no modules: {reason}")
    known = (module for modules in around.values() for module in reversed(modules))
    wanted = _matching("module", patterns, known, strict)
    return {name for name, modules in around.items() if not wanted.isdisjoint(modules)}


def _types(node: Node) -> set[str]:
    return {written_type(node)} if is_weights_node(node) else {node.op_type, written_type(node)}


def _all_sites(scope: Scope, sides: Sequence[str]) -> Iterator[Site]:
    for node in scope.nodes:
        for io in ("input",) if node.op_type == INPUT else sides:
            yield from scope.sites(node, io)


def _stored_sites(scope: Scope, sides: Sequence[str]) -> Iterator[Site]:
    """What tasks write, under one imported name each, and what they read from memory."""
    imported: dict[Value, Value] = {}
    for value, twin in scope.twins.items():
        if twin not in imported or value.name == twin.name:
            imported[twin] = value
    tasks = set(scope.tasks.values())
    written = {_named(v, imported) for node in tasks for v in node.outputs if v}
    for site in _all_sites(scope, sides):
        if site.io == "output":
            if site.value in written:
                yield site
        elif site.node.name in scope.tasks and site.node.op_type != INPUT:
            stored = scope.twins.get(site.value)
            if stored and stored.constant is None:
                yield site


def _named(value: Value, imported: dict[Value, Value]) -> Value | None:
    """The imported value that this lowered one is, or else that a view of it is."""
    pending = [value]
    while pending:
        value = pending.pop()
        if value in imported:
            return imported[value]
        pending += (node.output for node in value.consumers if _is_view_of(node, value))
    return None


def _is_view_of(node: Node, value: Value) -> bool:
    return not computes(node) and node.op_type != "Assign" and node.inputs[0] is value


def _tasks_of(scope: Scope, sites: Iterable[Site]) -> frozenset[str]:
    names = (site.node.name for site in sites)
    return frozenset(scope.tasks[name].name for name in names if name in scope.tasks)


def _matching(kind: str, patterns: Sequence[str], names: Iterable[str], strict: bool) -> set[str]:
    known = dict.fromkeys(names) if patterns else {}
    matched: set[str] = set()
    for pattern in patterns:
        # A name may itself hold brackets or stars.
        found = [pattern] if pattern in known else []
        if re.search(r"[*?[]", pattern):
            found += filter(re.compile(fnmatch.translate(pattern)).match, known)
        if strict and not found:
            near = ", ".join(map(repr, _near_names(pattern, known)))
            hint = f"; the nearest are {near}" if near else ""
            raise GerundError(Code.NOT_FOUND, f"no {kind} matches {pattern!r:.200}{hint}")
        matched.update(found)
    return matched


def _near_names(pattern: str, names: Collection[str]) -> list[str]:
    wanted = re.sub(r"[*?]", "", pattern).casefold()[:200]
    if holding := [name for name in names if wanted in name.casefold()]:
        return holding[:_SUGGESTIONS]
    # Exporters' names are paths, and people tend to remember the last part.
    whole = "/" in wanted
    keys: dict[str, str] = {}
    for name in list(names)[:_MOST_COMPARED]:
        keys.setdefault((name if whole else name.rpartition("/")[2]).casefold()[-200:], name)
    close = difflib.get_close_matches(wanted, keys, _SUGGESTIONS)
    return [keys[key] for key in close or difflib.get_close_matches(wanted, keys, _SUGGESTIONS, 0)]
