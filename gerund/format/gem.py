"""The `.gem` file: a fixed preamble, a protobuf header, and weights to map into memory."""

import errno
import hashlib
import mmap
import os
import secrets
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from gerund.cache import hash_mapping
from gerund.errors import Code, GerundError
from gerund.format.decoding import decode
from gerund.format.encoding import aligned, encode
from gerund.format.generated import gem_pb2
from gerund.format.model import CompiledModel
from gerund.format.validation import blaming
from gerund.wire.magic import CHECKSUM, MAGIC

# The newest. A file gets the oldest version that can hold its model.
FORMAT_VERSION = 2
# Magic, format version, header size, weights size. The SHA-256 of all else follows.
PREAMBLE = struct.Struct("<8sQQQ")
HEADER_START = CHECKSUM.stop
_LARGEST_HEADER = 256 * 2**20


def write_gem(model: CompiledModel, path: str | os.PathLike[str]) -> str:
    """Replace the file at once or not at all, and return its checksum.

    The same model always gives the same bytes.
    """
    # Replacing a link's target, and not the link, is what writing to a path usually does.
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise GerundError(Code.INVALID_ARGUMENT, f"cannot write {str(path)!r}: not a regular file")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            try:
                parts = gem_parts(model)
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise file_error("write", path, error) from error
    return parts[0][CHECKSUM].hex()


def gem_parts(model: CompiledModel) -> list[memoryview]:
    """The file's content in pieces, which share the memory of the model's weights."""
    message, blobs = encode(model)
    header = message.SerializeToString(deterministic=True)
    if len(header) > _LARGEST_HEADER:
        sizes = f"it takes {len(header):,} bytes, and the limit is {_LARGEST_HEADER:,}"
        problem = f"the graph is too large for a .gem header: {sizes}"
        raise GerundError(Code.RESOURCE_EXHAUSTED, problem)
    weights_size = sum(aligned(blob.size) for blob in blobs)
    preamble = PREAMBLE.pack(MAGIC, _version_for(model), len(header), weights_size)
    digest = hashlib.sha256(preamble)
    parts = []
    for content in (memoryview(header), *(blob.data for blob in blobs)):
        parts += [content, memoryview(bytes(aligned(len(content)) - len(content)))]
    for part in parts:
        digest.update(part)
    return [memoryview(preamble + digest.digest()), *parts]


def _version_for(model: CompiledModel) -> int:
    if model.text:
        return 2
    graphs = [model.source, *(graph for node in model.source.walk() for graph in node.subgraphs)]
    return 2 if any(value.holds_objects for graph in graphs for value in graph.values()) else 1


def read_gem(path: str | os.PathLike[str]) -> CompiledModel:
    """Validate the whole file and return its model, whose weights are mapped and read-only."""
    try:
        with opened_gem(path) as gem:
            return gem.decode()
    except OSError as error:
        raise file_error("read", path, error) from error
    except GerundError as error:
        raise GerundError(error.code, f"{str(path)!r}: {error}") from error


@dataclass(frozen=True, slots=True)
class GemFile:
    content: mmap.mmap
    # What the file claims, which is known to be true once `opened_gem` has ended.
    checksum: str
    header_size: int

    def decode(self) -> CompiledModel:
        content = memoryview(self.content)[HEADER_START:]
        with blaming("the header"):
            try:
                header = gem_pb2.Model.FromString(bytes(content[: self.header_size]))
            except DecodeError as error:
                raise ValueError("it is not a protobuf message") from error
            model = decode(header, content[aligned(self.header_size) :])
        model.checksum = self.checksum
        return model


@contextmanager
def opened_gem(path: str | os.PathLike[str]) -> Iterator[GemFile]:
    """Open the file for a block, while another thread verifies its checksum.

    A wrong checksum replaces any error that the block raises, since damage is then the cause.
    """
    with Path(path).open("rb") as file:
        gem = _map(file)
    mapping, digest = gem.content, hashlib.sha256(gem.content[: CHECKSUM.start])
    rest = digest.update, mapping, HEADER_START, len(mapping)
    hashing = threading.Thread(target=hash_mapping, args=rest, name="gerund checksum", daemon=True)
    hashing.start()
    try:
        yield gem
    finally:
        hashing.join()
        if digest.hexdigest() != gem.checksum:
            message = "the file is damaged: its checksum does not match"
            raise GerundError(Code.INVALID_MODEL, message) from None


def _map(file: BinaryIO) -> GemFile:
    start = file.read(HEADER_START)
    if not start.startswith(MAGIC):
        raise GerundError(Code.INVALID_MODEL, "not a .gem file")
    _, version, header_size, weights_size = PREAMBLE.unpack_from(start.ljust(HEADER_START, b"\0"))
    if not 1 <= version <= FORMAT_VERSION and len(start) == HEADER_START:
        raise GerundError(
            Code.VERSION_MISMATCH,
            f"the file has format version {version}, and this Gerund reads up to version "
            f"{FORMAT_VERSION}; upgrade Gerund or compile the model again",
        )
    weights_start = HEADER_START + aligned(header_size)
    size, wanted = os.fstat(file.fileno()).st_size, weights_start + weights_size
    if size != wanted:
        fault = "truncated" if size < wanted else "damaged"
        raise GerundError(Code.INVALID_MODEL, f"the file is {fault}: {size} bytes, not {wanted}")
    if header_size > _LARGEST_HEADER:
        raise GerundError(Code.INVALID_MODEL, f"the header is over {_LARGEST_HEADER} bytes")
    mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    return GemFile(mapping, start[CHECKSUM].hex(), header_size)


def file_error(action: str, path: str | os.PathLike[str], error: OSError) -> GerundError:
    code = {
        errno.ENOENT: Code.NOT_FOUND,
        errno.EACCES: Code.PERMISSION_DENIED,
        errno.ENOSPC: Code.RESOURCE_EXHAUSTED,
        errno.EDQUOT: Code.RESOURCE_EXHAUSTED,
        errno.EFBIG: Code.RESOURCE_EXHAUSTED,
        errno.ENOMEM: Code.RESOURCE_EXHAUSTED,
    }.get(error.errno or 0, Code.INVALID_ARGUMENT)
    return GerundError(code, f"cannot {action} {str(path)!r}: {error.strerror}")
