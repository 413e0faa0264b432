"""The `load` operation: compile if need be, then upload."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.magic import SMALLEST_REUSED_BYTES, is_gem
from gerund.wire.messages import error_of
from gerund.wire.models import ModelInfo, ModelOptions, check_name, name_from
from gerund_client.content import Content, FileContent, PiecedContent
from gerund_client.operations import Endpoint, Operation, Receive
from gerund_client.sources import is_on_hub, locate, stem_of

if TYPE_CHECKING:
    from gerund.format.recording import Recording

# Far above what another CPU or thread count changes, and below what float16 does.
VERIFY_TOLERANCE = 1e-3

# (stage, done, total). The stages are "fetch" (in bytes, of each file), "compile", "upload" (in
# bytes), "start" and "verify" (in requests).
Progress: TypeAlias = Callable[[str, int, int], None]
Shapes: TypeAlias = Mapping[str, Sequence[int]]


def load(
    endpoint: Endpoint,
    source: str | os.PathLike[str],
    name: str | None,
    progress: Progress | None,
    optimisation: int,
    shapes: Iterable[Shapes],
    onnx_file: str | None,
    verify: str | os.PathLike[str] | None,
    tolerance: float,
    options: dict[str, Any],
) -> Operation[ModelInfo]:
    path, shapes = Path(source), list(shapes)
    report = progress or (lambda stage, done, total: None)
    request: Fields = {
        "op": "load",
        "model": name_from(stem_of(source)) if name is None else check_name(name),
        "options": _checked(options).to_wire(),
    }
    recording = None
    if verify is not None:
        recording = yield partial(_open_recording, Path(verify))
        request |= {"op": "load_verified", "exchanges": len(recording), "tolerance": tolerance}
    with ExitStack() as stack:
        content: Content
        if is_on_hub(source) or not (yield partial(_is_compiled, path)):
            # Better to learn now than after compiling that there is no daemon.
            yield from endpoint.ask("list")
            path, onnx_file = yield partial(locate, source, onnx_file, partial(report, "fetch"))
            report("compile", 0, 0)
            content = yield partial(_compile, path, optimisation, shapes, onnx_file)
        elif shapes or optimisation != 1 or onnx_file:
            raise GerundError(
                Code.INVALID_ARGUMENT,
                f"{path} is already compiled: optimisation and shapes apply to ONNX files, "
                "and onnx_file to folders",
            )
        else:
            content = FileContent(stack.enter_context(_open(path)))
        reply = yield from _upload(endpoint, request, content, recording, report)
    if error := error_of(reply):
        raise GerundError(error.code, f"cannot load {os.fspath(source)!r}: {error}")
    return ModelInfo.from_wire(reply["result"]["model"])


def _upload(
    endpoint: Endpoint,
    request: Fields,
    content: Content,
    recording: "Recording | None",
    report: Progress,
) -> Operation[Fields]:
    total = content.size
    if total >= SMALLEST_REUSED_BYTES:
        request = {**request, "checksum": (yield content.checksum)}
    connection, call_id = endpoint.open({**request, "size": total})
    answered = False
    try:
        while wanted := (frame := (yield Receive(connection, call_id))).header.get("item"):
            if recording and "exchange" in wanted:
                report("verify", wanted["exchange"], len(recording))
                exchange = yield partial(recording.__getitem__, wanted["exchange"])
                connection.send({"id": call_id, "op": "chunk"}, exchange.to_buffers())
                continue
            if wanted["size"]:
                chunk = yield partial(content.read, wanted["offset"], wanted["size"])
                connection.send({"id": call_id, "op": "chunk"}, [chunk])
            done = wanted["offset"] + wanted["size"]
            report("upload", done, total)
            if done == total:
                report("start", 0, 0)
        answered = True
    finally:
        connection.finish(call_id, answered=answered)
    reply: Fields = frame.header
    return reply


def _checked(options: dict[str, Any]) -> ModelOptions:
    known = [option.name for option in fields(ModelOptions)]
    for key in options:
        if key not in known:
            raise GerundError(
                Code.INVALID_ARGUMENT, f"{key!r} is no load option; there are {', '.join(known)}"
            )
    return ModelOptions.from_wire(options)


def _open(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        from gerund.format.gem import file_error

        raise file_error("read", path, error) from None


def _open_recording(folder: Path) -> "Recording":
    from gerund.format.recording import Recording

    return Recording(folder)


def _is_compiled(path: Path) -> bool:
    """The daemon judges the content of what is called a `.gem`."""
    return path.suffix == ".gem" or is_gem(path)


def _compile(
    source: Path, optimisation: int, shapes: Sequence[Shapes], onnx_file: str | None
) -> Content:
    from gerund_client.compiling import compiled

    return PiecedContent(compiled(source, optimisation, shapes, onnx_file))
