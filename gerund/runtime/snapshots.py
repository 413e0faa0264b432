"""Objects that hold graphs and arrays, as bytes from which another process maps them again.

A snapshot is a pickle, so it must come from where executable code may: see `gerund.cache`. It is
the sizes of its two pickles, the objects, where each array lies, and then the arrays' memory.
"""

import ctypes
import io
import mmap
import pickle
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gerund.format.decoding import LARGEST_SMALL_BYTES
from gerund.format.encoding import ALIGNMENT
from gerund.graph import Array, DType, Node, Value

_SIZES = struct.Struct("<QQ")


class _Place(NamedTuple):
    in_file: bool
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


@dataclass(slots=True)
class _Stretch:
    """The addresses that some overlapping arrays take up."""

    low: int
    high: int
    arrays: list[int]


def take_snapshot(root: object, file: mmap.mmap) -> list[bytes | memoryview]:
    """The snapshot in pieces, good while `root` lives. What lies in `file` is only referred to."""
    objects, places = io.BytesIO(), io.BytesIO()
    writer = _Writer(objects)
    writer.dump(root)
    while unfilled := writer.unfilled:
        writer.unfilled = []
        writer.dump([(item, [getattr(item, name) for name in item.__slots__]) for item in unfilled])
    writer.dump([])
    placed, memory = _lay_out(writer.arrays, file)
    _Writer(places).dump(placed)
    head = _SIZES.pack(objects.tell(), places.tell()) + objects.getvalue() + places.getvalue()
    return [head, bytes(-len(head) % ALIGNMENT), *memory]


def restore_snapshot(snapshot: memoryview, file: mmap.mmap) -> Any:
    """The arrays are read-only views of the snapshot or the file, and overlap as they did."""
    objects_size, places_size = _SIZES.unpack_from(snapshot)
    middle = _SIZES.size + objects_size
    end = middle + places_size
    own = np.frombuffer(snapshot[end + -end % ALIGNMENT :], np.uint8)
    shared = np.frombuffer(file, np.uint8)
    arrays = [
        np.ndarray(
            place.shape, place.dtype, shared if place.in_file else own, place.offset, place.strides
        )
        for place in pickle.loads(snapshot[middle:end])
    ]
    reader = _Reader(io.BytesIO(snapshot[_SIZES.size : middle]), arrays)
    root = reader.load()
    while unfilled := reader.load():
        for item, fields in unfilled:
            for name, field in zip(item.__slots__, fields, strict=True):
                setattr(item, name, field)
    return root


def _array(index: int) -> Array:
    """Stands in a pickle for the look-up of an array, which `_Reader` supplies."""
    raise NotImplementedError


def _blank(kind: type) -> object:
    return object.__new__(kind)


class _Writer(pickle.Pickler):
    """Nodes and values are written empty and filled later, or pickle would recurse along edges."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[Array] = []
        self.unfilled: list[Node | Value] = []

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Node | Value):
            self.unfilled.append(item)
            return _blank, (type(item),)
        if isinstance(item, np.ndarray) and item.nbytes and not item.dtype.hasobject:
            self.arrays.append(item)
            return _array, (len(self.arrays) - 1,)
        if isinstance(item, np.dtype) and item == np.dtype(item.type):
            # Pickle's own way gives a copy, where numpy has one object for each type.
            return np.dtype, (item.type,)
        return NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, arrays: list[Array]) -> None:
        super().__init__(file)
        self._arrays = arrays

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _array.__name__):
            return self._arrays.__getitem__
        return super().find_class(module, name)


def _lay_out(arrays: list[Array], file: mmap.mmap) -> tuple[list[_Place], list[bytes | memoryview]]:
    """Where each array will lie, and the memory of those outside the file, each byte once."""
    file_start = np.frombuffer(file, np.uint8).ctypes.data
    bounds = [np.lib.array_utils.byte_bounds(array) for array in arrays]
    stretches: list[_Stretch] = []
    for index in sorted(range(len(arrays)), key=bounds.__getitem__):
        low, high = bounds[index]
        if file_start <= low < file_start + len(file):
            continue
        if not stretches or low >= stretches[-1].high:
            stretches.append(_Stretch(low, high, []))
        stretches[-1].high = max(stretches[-1].high, high)
        stretches[-1].arrays.append(index)

    moved: dict[int, int] = {}
    memory: list[bytes | memoryview] = []
    size = 0
    # Small arrays lie together, since reading one maps its neighbours into memory too.
    for stretch in sorted(stretches, key=lambda s: s.high - s.low > LARGEST_SMALL_BYTES):
        # Each array keeps its alignment.
        padding = (stretch.low - size) % ALIGNMENT
        content = (ctypes.c_ubyte * (stretch.high - stretch.low)).from_address(stretch.low)
        memory += [bytes(padding), memoryview(content)]
        moved.update(dict.fromkeys(stretch.arrays, size + padding - stretch.low))
        size += padding + len(content)
    places = [
        _Place(
            i not in moved, a.ctypes.data + moved.get(i, -file_start), a.shape, a.strides, a.dtype
        )
        for i, a in enumerate(arrays)
    ]
    return places, memory
