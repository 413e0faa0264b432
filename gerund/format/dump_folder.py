"""A dump on disk: a file for each tensor, and an index with a line for each record."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gerund.errors import Code, GerundError
from gerund.format.tensor_file import load_tensor, save_tensor
from gerund.graph import Array
from gerund.wire.records import Record

INDEX = "index.jsonl"

# With what is put around it, a name stays far below the 255 bytes that a file's may have.
_LONGEST_NAME = 150


def file_name_part(name: str) -> str:
    """Harmless in a path and on a terminal. Different names may give the same result."""
    # A name's end tells it from its neighbours.
    return re.sub(r"[^A-Za-z0-9_-]", "_", name[-_LONGEST_NAME:])


def is_dump(folder: Path) -> bool:
    return (folder / INDEX).is_file()


class DumpFolder:
    """Files are numbered, so they cannot collide. An earlier dump is never overwritten."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0
        folder.mkdir(parents=True, exist_ok=True)
        if is_dump(folder) and (folder / INDEX).stat().st_size:
            message = f"{folder} holds a dump already; choose another folder or remove it"
            raise GerundError(Code.ALREADY_EXISTS, message)
        self._index = (folder / INDEX).open("w", encoding="ascii", buffering=1)

    def add(self, record: Record) -> None:
        self._index.write(json.dumps(self._entry(record), allow_nan=False) + "\n")

    def close(self) -> None:
        self._index.close()

    def _entry(self, record: Record) -> dict[str, Any]:
        entry = record.to_data()
        if record.array is not None:
            step = f"step-{int(record.step)}"
            stem = f"{step}/{self._count:05}.{file_name_part(record.tensor_name)}.{record.io}"
            self._count += 1
            (self._folder / step).mkdir(exist_ok=True)
            entry["file"] = save_tensor(self._folder, stem, record.array)
        if record.inputs:
            entry["inputs"] = [self._entry(operand) for operand in record.inputs]
        return entry


def dumped_steps(folder: Path) -> list[int]:
    """Those of which tensors were saved, in order."""
    with _reading(folder):
        return sorted({int(entry["step"]) for entry in _saved_entries(folder)})


def read_dump(folder: Path, step: int | None = None) -> Iterator[Record]:
    """The saved tensors of one step, by default the first, with their arrays mapped."""
    found = False
    with _reading(folder):
        for entry in _saved_entries(folder):
            if step in (None, entry["step"]):
                step, found = entry["step"], True
                yield _record(entry, _load(folder, entry["file"]))
    if not found:
        which = "" if step is None else f" of step {step}"
        raise GerundError(Code.NOT_FOUND, f"the dump in {folder} holds no tensors{which}")


def _saved_entries(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / INDEX).open(encoding="utf-8") as index:
        yield from (e for e in map(json.loads, index) if e["kind"] == "tensor" and "file" in e)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError, TypeError, EOFError) as error:
        message = f"{folder} is not a whole dump from `gectl dump --out`: {error}"
        raise GerundError(Code.INVALID_ARGUMENT, message) from error


def _load(folder: Path, name: str) -> Array:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"the file {name!r} lies outside it")
    return load_tensor(folder / name)


def _record(entry: dict[str, Any], array: Array) -> Record:
    names = ("step", "op_name", "op_type", "tensor_name", "io", "index", "dtype", "masked")
    facts = {name: entry[name] for name in names}
    # The first release's dumps lack these.
    facts |= {name: entry.get(name, "") for name in ("module", "source")}
    iteration = tuple(entry["iteration"])
    return Record("tensor", shape=array.shape, iteration=iteration, array=array, **facts)
