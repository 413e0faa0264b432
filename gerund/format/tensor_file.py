"""One tensor as a file with no pickle: `.npy`, or JSON for strings that `.npy` cannot hold."""

import json
from pathlib import Path
from typing import IO

import numpy as np

from gerund.graph import Array
from gerund.graph.conversion import widened
from gerund.graph.dtypes import STRING
from gerund.wire.strings import as_strings, encoded_size

# numpy pads each string to the longest. Beyond this many characters, that may not multiply them.
_MOST_PADDED = 1 << 24


def suffix_for(array: Array) -> str:
    if array.dtype != STRING:
        return ".npy"
    padded = array.size * max(map(len, array.flat), default=0)
    is_wasteful = padded > max(_MOST_PADDED, 4 * encoded_size(array))
    # It pads with NUL, and so takes a string's own last NUL for padding.
    return ".json" if is_wasteful or any(text.endswith("\0") for text in array.flat) else ".npy"


def write_tensor(file: IO[bytes], array: Array, suffix: str) -> None:
    """`suffix` is what `suffix_for` says. Types that numpy cannot read back are widened exactly."""
    if suffix == ".json":
        file.write(json.dumps(array.tolist()).encode())
    else:
        stored = array.astype(str) if array.dtype == STRING else widened(array)
        np.save(file, stored, allow_pickle=False)


def save_tensor(folder: Path, stem: str, array: Array) -> str:
    """Returns the name of the file."""
    suffix = suffix_for(array)
    with (folder / f"{stem}{suffix}").open("wb") as file:
        write_tensor(file, array, suffix)
    return f"{stem}{suffix}"


def load_tensor(path: Path) -> Array:
    """What `save_tensor` wrote, with numbers mapped into memory."""
    if path.suffix == ".json":
        return as_strings(path.name, json.loads(path.read_bytes()))
    array = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    return as_strings(path.name, array) if array.dtype.kind == "U" else array
