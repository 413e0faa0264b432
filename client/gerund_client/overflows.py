"""Reading the daemon's overflow store, for both clients."""

from gerund.wire.reports import OverflowGroup, OverflowReport
from gerund_client.operations import Endpoint, Operation, Streamed


def groups(endpoint: Endpoint, name: str, clear: bool) -> Operation[list[OverflowGroup]]:
    result = yield from endpoint.ask("overflows", model=name, clear=clear)
    return [OverflowGroup.from_wire(group) for group in result["groups"]]


def report(endpoint: Endpoint, report_id: str) -> Operation[OverflowReport]:
    stream = Streamed(endpoint.path, {"op": "overflow_report", "report": report_id})
    try:
        frame = yield from stream.get()
    finally:
        stream.close()
    assert frame
    return OverflowReport.from_wire(frame.header["item"], frame.payload)
