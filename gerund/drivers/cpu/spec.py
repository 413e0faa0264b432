"""A spec describes one native function: what its code depends on, and how to write that code."""

from typing import Any, Protocol, TypeVar, get_type_hints

from gerund.drivers.cpu.arguments import Arguments
from gerund.drivers.cpu.tile import TileCode

_A = TypeVar("_A", bound=Arguments, contravariant=True)


class Spec(Protocol[_A]):
    """A frozen dataclass that holds all that its code depends on: its `repr` keys the cache."""

    def emit(self, k: TileCode, a: _A) -> None:
        """Write the code of one tile. The annotation of `a` declares the function's arguments."""


def record_of(spec: type[Any]) -> type[Arguments]:
    """The record that a class of spec takes."""
    record = get_type_hints(spec.emit).get("a")
    if not (isinstance(record, type) and issubclass(record, Arguments)):
        raise TypeError(f"{spec.__name__}.emit must annotate `a` with its Arguments, not {record}")
    return record
