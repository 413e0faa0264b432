"""A kernel's arguments: one record, declared by name and type, that `bind` fills and `emit` reads.

    class ScaleArguments(Arguments):
        x: Memory
        count: Integer

`bind` makes one from Python values, as in `ScaleArguments(x=Ref.input(0), count=12)`. `emit` is
given one whose fields are values of the generated code, so there `a.count` is a `Val`.

Native code gets two flat arrays, of pointers and of integers. The fields lie in them in the order
of their declaration. A list lies after all that, and its field holds its length and its place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    TypeVar,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np
from numpy.typing import DTypeLike

from gerund.drivers.cpu.dsl import Pointer, Val
from gerund.drivers.cpu.pages import address_of
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array
from gerund.graph.dtypes import FLOAT64, INT64

Given = TypeVar("Given")
Read = TypeVar("Read")
A = TypeVar("A", bound="Arguments")

INPUT, OUTPUT, SCRATCH, ADDRESS = range(4)


class Ref(NamedTuple):
    """Memory that a phase gets a pointer to. Offsets are in bytes."""

    kind: int
    position: int
    offset: int

    @staticmethod
    def input(position: int, offset: int = 0) -> Ref:
        """An omitted input is a null pointer."""
        return Ref(INPUT, position, offset)

    @staticmethod
    def output(position: int = 0, offset: int = 0) -> Ref:
        return Ref(OUTPUT, position, offset)

    @staticmethod
    def scratch(offset: int = 0) -> Ref:
        """The task's `scratch_bytes`, which all threads and phases share."""
        return Ref(SCRATCH, 0, offset)

    @staticmethod
    def packed(array: Array, offset: int = 0) -> Ref:
        """An array from `Context.pack`, or a dense view of one."""
        return Ref(ADDRESS, 0, address_of(array) + offset)

    @staticmethod
    def null() -> Ref:
        """For a field that this kernel's code does not read."""
        return Ref(ADDRESS, 0, 0)


class Untyped:
    """A `Memory` field in generated code. Its element type is the spec's to say."""

    def __init__(self, pointer: Pointer) -> None:
        self._pointer = pointer

    def of(self, dtype: DTypeLike) -> Pointer:
        return self._pointer.view(dtype)


class Items(Generic[Read]):
    """A list field in generated code. Each access writes loads, so keep it out of hot loops."""

    def __init__(self, k: TileCode, kind: _Kind, count: Val, buffer: Val, integer: Val) -> None:
        self.count = count
        self._k, self._kind, self._buffer, self._integer = k, kind, buffer, integer

    def __getitem__(self, index: int | Val) -> Read:
        kind = self._kind
        place = self._buffer + index * kind.buffers, self._integer + index * kind.integers
        item: Read = kind.read(self._k, *place)
        return item

    def exactly(self, count: int) -> list[Read]:
        """All items of a list whose length the spec decides. Any other length fails the task."""
        self._k.require_length(self.count, count)
        return [self[index] for index in range(count)]

    # Python would otherwise iterate by indexing, without end.
    __iter__ = None


class _Field(Generic[Given, Read]):
    """Tells mypy that `bind` passes a `Given` for the field, and that `emit` reads a `Read`."""

    if TYPE_CHECKING:

        def __set__(self, record: object, value: Given) -> None: ...

        def __get__(self, record: object, owner: type) -> Read: ...


class Integer(_Field[int, Val]):
    """An int64. A symbolic integer passes through as it is."""


class Real(_Field[float, Val]):
    """A float64."""


class Memory(_Field[Ref, Untyped]):
    """A pointer."""


class IntegerList(_Field[Sequence[int], Items[Val]]):
    """Any number of int64."""


class MemoryList(_Field[Sequence[Ref], Items[Untyped]]):
    """Any number of pointers."""


class ListOf(_Field[Sequence[A], Items[A]]):
    """Any number of records."""


class Flat(NamedTuple):
    """Arguments as native code gets them."""

    buffers: list[Ref]
    integers: list[int]


class _Kind:
    """How the fields of one type are checked, written and read."""

    # How much of each flat array a field takes.
    buffers = integers = 0
    expected = ""

    def accepts(self, value: object) -> bool:
        raise NotImplementedError

    def write(self, value: Any, flat: Flat, buffer: int, integer: int) -> None:
        raise NotImplementedError

    def read(self, k: TileCode, buffer: int | Val, integer: int | Val) -> Any:
        raise NotImplementedError


class _IntegerKind(_Kind):
    integers = 1
    expected = "an integer"

    def accepts(self, value: object) -> bool:
        # Converting a symbolic integer would fix its value, so this rules out what is surely none.
        others = (float, np.floating, str, tuple, list, np.ndarray, Arguments)
        return value is not None and not isinstance(value, others)

    def write(self, value: int, flat: Flat, buffer: int, integer: int) -> None:
        flat.integers[integer] = value

    def read(self, k: TileCode, buffer: int | Val, integer: int | Val) -> Val:
        return Pointer(k.text, "%integers", INT64)[integer]


class _RealKind(_IntegerKind):
    expected = "a number"

    def accepts(self, value: object) -> bool:
        return isinstance(value, int | float | np.number)

    def write(self, value: float, flat: Flat, buffer: int, integer: int) -> None:
        flat.integers[integer] = int(np.float64(value).view(INT64))

    def read(self, k: TileCode, buffer: int | Val, integer: int | Val) -> Val:
        return super().read(k, buffer, integer).view(FLOAT64)


class _MemoryKind(_Kind):
    buffers = 1
    expected = "a Ref"

    def accepts(self, value: object) -> bool:
        return isinstance(value, Ref)

    def write(self, value: Ref, flat: Flat, buffer: int, integer: int) -> None:
        flat.buffers[buffer] = value

    def read(self, k: TileCode, buffer: int | Val, integer: int | Val) -> Untyped:
        slot = Pointer(k.text, "%pointers", INT64) + buffer
        return Untyped(Pointer(k.text, k.text.assign(f"load ptr, ptr {slot.name}"), np.uint8))


class _ListKind(_Kind):
    # The length, and where the items start in each array.
    integers = 3

    def __init__(self, item: _Kind) -> None:
        self._item = item
        self.expected = f"a list, each item {item.expected}"

    def accepts(self, value: object) -> bool:
        return isinstance(value, list | tuple) and all(map(self._item.accepts, value))

    def write(self, value: Sequence[Any], flat: Flat, buffer: int, integer: int) -> None:
        flat.integers[integer : integer + 3] = len(value), len(flat.buffers), len(flat.integers)
        _append(self._item, value, flat)

    def read(self, k: TileCode, buffer: int | Val, integer: int | Val) -> Items[Any]:
        header = (_IntegerKind().read(k, buffer, integer + word) for word in range(3))
        return Items(k, self._item, *header)


class _RecordKind(_Kind):
    def __init__(self, record: type[Arguments], fields: Mapping[str, _Kind]) -> None:
        self._record, self.expected = record, f"a {record.__name__}"
        self.fields = fields
        self._places = []
        for name, kind in fields.items():
            self._places.append((name, kind, self.buffers, self.integers))
            self.buffers += kind.buffers
            self.integers += kind.integers

    def accepts(self, value: object) -> bool:
        # A subclass has other places.
        return type(value) is self._record

    def write(self, value: Arguments, flat: Flat, buffer: int, integer: int) -> None:
        for name, kind, buffers_before, integers_before in self._places:
            kind.write(value._given[name], flat, buffer + buffers_before, integer + integers_before)

    def read(self, k: TileCode, buffer: int | Val, integer: int | Val) -> Arguments:
        record = object.__new__(self._record)
        for name, kind, buffers_before, integers_before in self._places:
            setattr(record, name, kind.read(k, buffer + buffers_before, integer + integers_before))
        return record


def _append(kind: _Kind, values: Sequence[Any], flat: Flat) -> None:
    """The values lie side by side, and any lists within them after the last."""
    buffer, integer = len(flat.buffers), len(flat.integers)
    flat.buffers.extend([Ref.null()] * (kind.buffers * len(values)))
    flat.integers.extend([0] * (kind.integers * len(values)))
    for index, value in enumerate(values):
        kind.write(value, flat, buffer + index * kind.buffers, integer + index * kind.integers)


def _kind_of(declared: Any, field: str) -> _Kind:
    if get_origin(declared) is ListOf:
        return _ListKind(_kind_of(get_args(declared)[0], field))
    if isinstance(declared, type) and issubclass(declared, Arguments):
        return declared._kind
    kinds = {
        Integer: _IntegerKind(),
        Real: _RealKind(),
        Memory: _MemoryKind(),
        IntegerList: _ListKind(_IntegerKind()),
        MemoryList: _ListKind(_MemoryKind()),
    }
    if declared not in kinds:
        names = ", ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{field} is declared as {declared}, not as {names}, ListOf or a record")
    return kinds[declared]


@dataclass_transform(kw_only_default=True, eq_default=False)
class Arguments:
    """The base of every record. A field is one of the types above, or another record.

    Only `emit` can read the fields; a record that `bind` made is for `Function.phase` alone.
    """

    _kind: ClassVar[_RecordKind]

    def __init_subclass__(cls) -> None:
        fields = {
            name: _kind_of(declared, f"{cls.__name__}.{name}")
            for name, declared in get_type_hints(cls).items()
            if get_origin(declared) is not ClassVar
        }
        cls._kind = _RecordKind(cls, fields)

    def __init__(self, **given: Any) -> None:
        record, fields = type(self).__name__, self._kind.fields
        if given.keys() != fields.keys():
            problems = [f"lacks {name}" for name in fields if name not in given]
            problems += [f"has no field {name}" for name in given if name not in fields]
            raise TypeError(f"{record} {' and '.join(problems)}")
        for name, kind in fields.items():
            if not kind.accepts(given[name]):
                raise TypeError(f"{record}.{name} must be {kind.expected}, not {given[name]!r}")
        self._given = given


def flatten(arguments: Arguments) -> Flat:
    flat = Flat([], [])
    _append(arguments._kind, [arguments], flat)
    return flat


def load(k: TileCode, record: type[A]) -> A:
    """Write the code that loads a phase's arguments."""
    return cast(A, record._kind.read(k, 0, 0))
