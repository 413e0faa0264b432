"""The operations on watches; see docs/dump-protocol.md."""

from functools import partial

from gerund.wire.codec import Fields
from gerund.wire.messages import optional, required
from gerund_daemon.dumps.watches import Watches
from gerund_daemon.frontends.socket.calls import Call, Operation
from gerund_daemon.models.manager import ModelManager


def watch_operations(watches: Watches, manager: ModelManager) -> dict[str, Operation]:
    return {
        "watch": Operation(partial(_watch, watches, manager), admin=True),
        "watches": Operation(partial(_watches, watches), admin=True),
        "remove_watch": Operation(partial(_remove_watch, watches), admin=True),
    }


async def _watch(watches: Watches, manager: ModelManager, call: Call) -> Fields:
    baseline = None
    if call.fields.get("baseline") is not None:
        baseline = call.exchanges("baseline", manager.settings.limits.io_timeout)
    is_stored = optional(call.fields, "store", bool)
    watch = await watches.define(call.fields, baseline)
    if is_stored:
        return {"watch": await watches.store(watch)}
    call.wait_for_slow_reader()
    return {"watch": await watches.follow(watch, call)}


async def _watches(watches: Watches, call: Call) -> Fields:
    return {"watches": await watches.describe(required(call.fields, "model", str))}


async def _remove_watch(watches: Watches, call: Call) -> Fields:
    await watches.remove(required(call.fields, "model", str), required(call.fields, "watch", str))
    return {}
