"""The operations on dumps, overflow reports and recordings; see docs/dump-protocol.md."""

from functools import partial

from gerund.wire.codec import Fields
from gerund.wire.messages import optional, required
from gerund.wire.selection import Selection
from gerund_daemon.dumps.recordings import Recordings
from gerund_daemon.dumps.server import DumpServer
from gerund_daemon.frontends.socket.calls import Call, Operation


def dump_operations(dumps: DumpServer, recordings: Recordings) -> dict[str, Operation]:
    return {
        "subscribe": Operation(partial(_subscribe, dumps), admin=True),
        "overflows": Operation(partial(_overflows, dumps), admin=True),
        "overflow_report": Operation(partial(_overflow_report, dumps), admin=True),
        "record": Operation(partial(_record, recordings), admin=True),
    }


async def _subscribe(dumps: DumpServer, call: Call) -> Fields:
    model, selection = required(call.fields, "model", str), Selection.from_wire(call.fields)
    async with dumps.subscription(model, selection, call) as subscriber:
        call.wait_for_slow_reader()
        await subscriber.send_until_ended()
    return {}


async def _overflows(dumps: DumpServer, call: Call) -> Fields:
    model, clear = required(call.fields, "model", str), optional(call.fields, "clear", bool)
    return {"groups": await dumps.overflows(model, clear=bool(clear))}


async def _overflow_report(dumps: DumpServer, call: Call) -> Fields:
    header, payload = await dumps.reports.read(required(call.fields, "report", str))
    await call.send(header, (payload,))
    return {}


async def _record(recordings: Recordings, call: Call) -> Fields:
    count, max_bytes = (required(call.fields, key, int) for key in ("count", "max_bytes"))
    return await recordings.record(required(call.fields, "model", str), count, max_bytes, call)
