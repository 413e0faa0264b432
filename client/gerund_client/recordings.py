"""Taking a recording from the daemon."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from gerund.format.recording import RecordingWriter
from gerund.wire.codec import Fields
from gerund.wire.exchanges import Exchange
from gerund.wire.messages import result_of
from gerund_client.operations import Operation, Streamed


def record(
    socket_path: Path,
    model: str,
    writer: RecordingWriter,
    count: int,
    max_bytes: int,
    progress: Callable[[int], None],
) -> Operation[Fields]:
    """`progress` is told how many requests are saved, first with 0 once the recording is live."""
    request = {"op": "record", "model": model, "count": count, "max_bytes": max_bytes}
    stream = Streamed(socket_path, request)
    try:
        while (frame := (yield from stream.get())) and "item" in frame.header:
            if "exchange" in frame.header["item"]:
                yield partial(writer.add, Exchange.from_buffer(frame.payload))
            progress(writer.count)
    finally:
        stream.close()
    assert frame
    return result_of(frame.header)
