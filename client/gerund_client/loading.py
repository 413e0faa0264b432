"""The `load` operation: compile if need be, then upload."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.messages import error_of
from gerund.wire.models import ModelInfo, ModelOptions, check_name, name_from
from gerund_client.steps import Endpoint, Receive, Steps

# (stage, done, total). The stages are "compile", "upload" (in bytes) and "start".
Progress: TypeAlias = Callable[[str, int, int], None]
Shapes: TypeAlias = Mapping[str, Sequence[int]]


def load(
    endpoint: Endpoint,
    source: str | os.PathLike[str],
    name: str | None,
    progress: Progress | None,
    optimisation: int,
    shapes: Iterable[Shapes],
    options: dict[str, Any],
) -> Steps[ModelInfo]:
    path, shapes = Path(source), list(shapes)
    report = progress or (lambda stage, done, total: None)
    request = {
        "op": "load",
        "model": name_from(path.stem) if name is None else check_name(name),
        "options": _checked(options).to_wire(),
    }
    with ExitStack() as stack:
        if not (yield partial(_is_compiled, path)):
            import tempfile

            # Better to learn now than after compiling that there is no daemon.
            yield from endpoint.ask("list")
            folder = tempfile.TemporaryDirectory(prefix="gerund-", ignore_cleanup_errors=True)
            compiled = Path(stack.enter_context(folder), "model.gem")
            report("compile", 0, 0)
            yield partial(_compile, path, compiled, optimisation, shapes)
            path = compiled
        elif shapes or optimisation != 1:
            raise GerundError(
                Code.INVALID_ARGUMENT,
                f"{path} is already compiled: optimisation and shapes apply to ONNX files",
            )
        reply = yield from _upload(endpoint, request, stack.enter_context(_open(path)), report)
    if error := error_of(reply):
        raise GerundError(error.code, f"cannot load {os.fspath(source)!r}: {error}")
    return ModelInfo.from_wire(reply["result"]["model"])


def _upload(endpoint: Endpoint, request: Fields, file: BinaryIO, report: Progress) -> Steps[Fields]:
    total = os.fstat(file.fileno()).st_size
    connection, call_id = endpoint.open({**request, "size": total})
    answered = False
    try:
        while wanted := (frame := (yield Receive(connection, call_id))).header.get("item"):
            chunk = yield partial(os.pread, file.fileno(), wanted["size"], wanted["offset"])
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


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        from gerund.format.gem import file_error

        raise file_error("read", path, error) from None


def _is_compiled(path: Path) -> bool:
    if path.suffix == ".gem":
        # The daemon judges the content, and the client is spared the engine's imports.
        return True
    from gerund.format import is_gem

    return is_gem(path)


def _compile(source: Path, target: Path, optimisation: int, shapes: Sequence[Shapes]) -> None:
    from gerund.compiler import compile_model
    from gerund.format import write_gem

    write_gem(compile_model(source, optimisation=optimisation, shapes=shapes), target)
