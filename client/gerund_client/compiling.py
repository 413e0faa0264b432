"""Compiles a model for a load, unless the cache has the result for the same files."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import xxhash

from gerund.cache import ENGINE_DIGEST, digest, models_cache

# An entry starts with the size of its list of source files.
_SIZE_BYTES = 8


def compiled(
    source: Path,
    optimisation: int,
    shapes: Sequence[Mapping[str, Sequence[int]]],
    onnx_file: str | None = None,
) -> list[memoryview]:
    """The content of the model's `.gem`, in pieces."""
    cache = models_cache()
    choices = repr((optimisation, shapes, onnx_file))
    key = digest("compiled", ENGINE_DIGEST, str(source.absolute()), choices)
    if (entry := cache.get(key)) is not None:
        start = _SIZE_BYTES + int.from_bytes(entry[:_SIZE_BYTES])
        if _are_unchanged(json.loads(bytes(entry[_SIZE_BYTES:start]))):
            return [entry[start:]]

    from gerund.compiler import compile_model
    from gerund.format.gem import gem_parts

    checksums: dict[str, str | None] = {}

    def note(path: Path) -> None:
        checksums[str(path.absolute())] = _checksum(path)

    model = compile_model(
        source, optimisation=optimisation, shapes=shapes, before_reading=note, onnx_file=onnx_file
    )
    parts = gem_parts(model)
    # A file that was rewritten meanwhile may have been read in either form.
    if _are_unchanged(checksums):
        listed = json.dumps(checksums).encode()
        cache.put(key, len(listed).to_bytes(_SIZE_BYTES), listed, *parts)
    return parts


def _are_unchanged(checksums: Mapping[str, str | None]) -> bool:
    return all(found and _checksum(Path(path)) == found for path, found in checksums.items())


def _checksum(path: Path) -> str | None:
    """None for a file that cannot be read, or, like a pipe, not twice.

    A folder's is that of its listing, since a file that appears there may change the model.
    """
    try:
        if path.is_dir():
            return xxhash.xxh3_128_hexdigest(b"/".join(sorted(map(bytes, path.iterdir()))))
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError:
        pass
    return None
