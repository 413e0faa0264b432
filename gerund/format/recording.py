"""A recording on disk: a folder of tensors for each request, and an index with a line for each."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gerund.errors import Code, GerundError
from gerund.format.dump_folder import file_name_part
from gerund.format.tensor_file import load_tensor, save_tensor
from gerund.graph import Array
from gerund.graph.dtypes import dtype_name, dtype_named
from gerund.wire.exchanges import TENSOR_GROUPS, Exchange

FORMAT = 1
INDEX = "requests.jsonl"

# For the folder, and for all within one that was there before. It holds what users sent.
_PRIVATE = 0o700
_MALFORMED = (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, EOFError)


def is_recording(folder: Path) -> bool:
    return (folder / INDEX).is_file()


class RecordingWriter:
    """A request's line is written after its tensors, so a recording that is cut short is whole."""

    def __init__(self, folder: Path) -> None:
        self.count = 0
        self._folder = folder
        folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
        if is_recording(folder) and (folder / INDEX).stat().st_size:
            message = f"{folder} holds a recording already; choose another folder or remove it"
            raise GerundError(Code.ALREADY_EXISTS, message)

    def add(self, exchange: Exchange) -> None:
        number = f"{self.count:06}"
        (self._folder / number).mkdir(_PRIVATE, exist_ok=True)
        entry: dict[str, Any] = {"format": FORMAT, "request_ids": list(exchange.request_ids)}
        entry |= {"time": exchange.time, "seed": exchange.seed}
        for group in TENSOR_GROUPS:
            entry[group] = {}
            for position, (name, array) in enumerate(getattr(exchange, group).items()):
                stem = f"{number}/{group}.{position}.{file_name_part(name)}"
                file = save_tensor(self._folder, stem, array)
                entry[group][name] = {"file": file, "dtype": dtype_name(array.dtype)}
        if not self.count:
            (self._folder / INDEX).touch(_PRIVATE & 0o666)
        with (self._folder / INDEX).open("a", encoding="ascii") as index:
            index.write(json.dumps(entry) + "\n")
        self.count += 1


class Recording:
    """Holds at least one request. Each is read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if not is_recording(folder):
            lack = f"it has no {INDEX}" if folder.is_dir() else "there is no such folder"
            message = f"{folder} is not a recording from `gectl record`: {lack}"
            raise GerundError(Code.INVALID_ARGUMENT, message)
        # With the numbers of their lines.
        self._entries: list[tuple[int, Any]] = []
        versions = []
        for number, line in enumerate((folder / INDEX).read_bytes().splitlines(), 1):
            if line.strip():
                with self._reading(number):
                    self._entries.append((number, entry := json.loads(line)))
                    versions.append(entry["format"])
        if not versions:
            raise GerundError(Code.INVALID_ARGUMENT, f"the recording in {folder} holds no requests")
        if unknown := [version for version in versions if version != FORMAT]:
            message = f"{folder} has format {unknown[0]!r:.20}; this Gerund reads format {FORMAT}"
            raise GerundError(Code.VERSION_MISMATCH, message)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Exchange]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, position: int) -> Exchange:
        number, entry = self._entries[position]
        with self._reading(number):
            groups = {
                group: {name: self._load(stored) for name, stored in entry[group].items()}
                for group in TENSOR_GROUPS
            }
            ids, seed = tuple(map(str, entry["request_ids"])), int(entry["seed"])
            return Exchange(**groups, seed=seed, request_ids=ids, time=float(entry["time"]))

    def _load(self, stored: dict[str, str]) -> Array:
        file, dtype = stored["file"], stored["dtype"]
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"the file {file!r} lies outside it")
        # A copy, since each mapping would hold a file open.
        return np.array(load_tensor(self._folder / file), dtype_named(dtype), order="C")

    @contextmanager
    def _reading(self, line: int) -> Iterator[None]:
        try:
            yield
        except (RecursionError, *_MALFORMED) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            message = f"{self._folder} is not a whole recording: line {line} of {INDEX}: {reason}"
            raise GerundError(Code.INVALID_ARGUMENT, message) from error
