"""The operations on models, other than `infer`, which the connection relays itself."""

import math
from collections import deque
from functools import partial

import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.messages import optional, optional_list, required
from gerund.wire.models import ModelOptions
from gerund_daemon.frontends.socket.calls import CHUNKS_AHEAD, Call, Operation
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.models.store import ModelRecord
from gerund_daemon.models.verification import Verification

_CHUNK_BYTES = 4 << 20
_MOST_SPELLED = 4096


def model_operations(manager: ModelManager) -> dict[str, Operation]:
    return {
        "load": Operation(partial(_load, manager), admin=True),
        "load_verified": Operation(partial(_load_verified, manager), admin=True),
        "load_stored": Operation(partial(_load_stored, manager), admin=True),
        "unload": Operation(partial(_unload, manager), admin=True),
        "list": Operation(partial(_list, manager), admin=False),
        "inspect": Operation(partial(_inspect, manager), admin=False),
        "outline": Operation(partial(_outline, manager), admin=True),
        "spell": Operation(partial(_spell, manager), admin=True),
        "release": Operation(partial(_release, manager), admin=False),
    }


async def _load_verified(manager: ModelManager, call: Call) -> Fields:
    """An op of its own, since an older daemon would ignore a field and load without checking."""
    if not 0 < (tolerance := required(call.fields, "tolerance", float)) < math.inf:
        raise GerundError(Code.INVALID_ARGUMENT, f"tolerance must be above 0, not {tolerance}")
    exchanges = call.exchanges("exchanges", manager.settings.limits.io_timeout)
    verification = Verification(exchanges, tolerance)
    result = await _load(manager, call, verification)
    result["model"]["verified"] = {"requests": verification.requests, "error": verification.error}
    return result


async def _load(
    manager: ModelManager, call: Call, verification: Verification | None = None
) -> Fields:
    name, size = required(call.fields, "model", str), required(call.fields, "size", int)
    options = ModelOptions.from_wire(optional(call.fields, "options", dict) or {})
    info = None
    if (checksum := optional(call.fields, "checksum", str)) is not None:
        nothing_wanted = partial(call.send, {"offset": size, "size": 0})
        info = await manager.load_recent(
            name, size, options, checksum, nothing_wanted, verification
        )
    upload = partial(_upload, manager, call)
    info = info or await manager.load(name, size, options, upload, verification)
    return {"model": info.to_wire()}


async def _upload(manager: ModelManager, call: Call, record: ModelRecord) -> None:
    """The daemon asks for each chunk, so a slow disk never stalls the client's other calls."""
    limits = manager.settings.limits
    step = min(_CHUNK_BYTES, limits.max_frame_bytes, limits.max_held_bytes)
    asked: deque[tuple[int, int]] = deque()

    async def store_next() -> None:
        offset, size = asked.popleft()
        chunk = await call.next_chunk(limits.io_timeout)
        if len(chunk) != size:
            raise GerundError(Code.INVALID_ARGUMENT, f"a chunk has {len(chunk)} bytes, not {size}")
        await trio.to_thread.run_sync(manager.store.write, record, offset, chunk)

    for offset in range(0, record.size, step):
        size = min(step, record.size - offset)
        asked.append((offset, size))
        await call.send({"offset": offset, "size": size})
        if len(asked) == CHUNKS_AHEAD:
            await store_next()
    while asked:
        await store_next()


async def _load_stored(manager: ModelManager, call: Call) -> Fields:
    info = await manager.load_stored(required(call.fields, "model", str))
    return {"model": info.to_wire()}


async def _unload(manager: ModelManager, call: Call) -> Fields:
    keep_stored = bool(optional(call.fields, "keep_stored", bool))
    await manager.unload(required(call.fields, "model", str), keep_stored=keep_stored)
    return {}


async def _list(manager: ModelManager, call: Call) -> Fields:
    return {"models": [info.to_wire() for info in manager.list()]}


async def _inspect(manager: ModelManager, call: Call) -> Fields:
    shapes = optional(call.fields, "shapes", dict)
    for name in shapes or ():
        sizes = optional_list(shapes or {}, name, int)
        if sizes is None or min(sizes, default=0) < 0:
            raise GerundError(Code.INVALID_ARGUMENT, f"the shape of {name!r} must list its sizes")
    plan = bool(optional(call.fields, "plan", bool))
    return await manager.inspect(required(call.fields, "model", str), plan=plan, shapes=shapes)


async def _outline(manager: ModelManager, call: Call) -> Fields:
    return await manager.ask(required(call.fields, "model", str), "outline", {})


async def _spell(manager: ModelManager, call: Call) -> Fields:
    tokens = optional_list(call.fields, "tokens", int) or []
    if len(tokens) > _MOST_SPELLED or not all(0 <= token < 2**32 for token in tokens):
        message = f"tokens must list at most {_MOST_SPELLED} ids from 0 to {2**32 - 1}"
        raise GerundError(Code.INVALID_ARGUMENT, message)
    return await manager.ask(required(call.fields, "model", str), "spell", {"tokens": tokens})


async def _release(manager: ModelManager, call: Call) -> Fields:
    kept = required(call.fields, "kept", str)
    deployment = manager.deployment(required(call.fields, "model", str), kept)
    deployment.dispatcher.release(call.session, kept)
    return {}
