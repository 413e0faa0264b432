"""Matches PyTorch's activations, saved by module name, with the tensors of the exported graph."""

from collections.abc import Collection, Mapping

from gerund.graph import Array, Graph, Value
from gerund.graph.provenance import enclosing_modules
from gerund.wire.records import Record
from gerund_client.cli.debug.differences import difference


def match_activations(
    graph: Graph, ours: Mapping[str, Array], activations: Mapping[str, Array]
) -> tuple[dict[str, Array], list[str]]:
    """The activations by tensor name, and the modules whose output was not found.

    They must be in the order in which the modules returned, as hooks save them.
    """
    exits = _exits(graph)
    prefix = _wrapper(exits.keys(), activations.keys())
    best: dict[str, tuple[float, Array]] = {}
    unmatched = []
    previous: list[str] = []
    for module, array in activations.items():
        # A module with no nodes did nothing, or was folded into the one before it, as a
        # BatchNorm is. Then it has the better claim to that one's output.
        names = [module] if module in ours else exits.get(prefix + module, previous)
        errors = {
            name: difference(Record("tensor"), ours[name], array, 1).relative_l2
            for name in reversed(names)
            if name in ours and ours[name].shape == array.shape
        }
        if not errors:
            unmatched.append(module)
            continue
        # Of several results, or of several calls, the hook kept one.
        name = min(errors, key=errors.__getitem__)
        previous = [name]
        if name not in best or errors[name] < best[name][0]:
            best[name] = errors[name], array
    return {name: array for name, (_, array) in best.items()}, unmatched


def _exits(graph: Graph) -> dict[str, list[str]]:
    """For each module, the tensors that are made inside it and used outside. "" is the model."""
    around = {node: set(enclosing_modules(node.provenance.module)) for node in graph.nodes()}

    def leaves(value: Value, module: str) -> bool:
        return graph.is_output(value) or any(module not in around[n] for n in value.consumers)

    exits = {"": [value.name for value in graph.outputs.values()]}
    for node, modules in around.items():
        for module in modules:
            names = (value.name for value in node.outputs if value and leaves(value, module))
            exits.setdefault(module, []).extend(names)
    return exits


def _wrapper(modules: Collection[str], hooked: Collection[str]) -> str:
    """What the graph's names have in front, if the hooked model was exported inside another."""
    prefixes = ["", *sorted(f"{module}." for module in modules if module)]
    return max(prefixes, key=lambda prefix: sum(prefix + name in modules for name in hooked))
