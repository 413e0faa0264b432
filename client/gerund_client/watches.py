"""Setting a watch in the daemon, and hearing of its hits."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from gerund.wire.codec import Fields
from gerund.wire.messages import result_of
from gerund_client.operations import Endpoint, Operation, Receive

if TYPE_CHECKING:
    from gerund.format.recording import Recording


def watch(
    endpoint: Endpoint,
    request: Fields,
    baseline: "Recording | None",
    on_item: Callable[[Fields], None],
) -> Operation[Fields]:
    """The watch's description, once it is stored or has ended."""
    count = len(baseline) if baseline else None
    connection, call_id = endpoint.open({**request, "op": "watch", "baseline": count})
    answered = False
    try:
        while item := (frame := (yield Receive(connection, call_id))).header.get("item"):
            on_item(item)
            if baseline and "exchange" in item:
                exchange = yield partial(baseline.__getitem__, item["exchange"])
                connection.send({"id": call_id, "op": "chunk"}, exchange.to_buffers())
        answered = True
    finally:
        connection.finish(call_id, answered=answered)
    described: Fields = result_of(frame.header)["watch"]
    return described
