"""The `embed` operation."""

from gerund.wire.codec import Fields
from gerund.wire.embedding import Embeddings, pack_texts
from gerund_client.operations import GRACE_SECONDS, Endpoint, Operation, seconds_to_wait


def embed(
    endpoint: Endpoint,
    name: str,
    texts: object,
    truncate: bool,
    timeout: float | None,
    request_id: str | None,
) -> Operation[Embeddings]:
    count, payload = pack_texts(texts)
    seconds = seconds_to_wait(timeout)
    request: Fields = {"op": "embed", "model": name, "count": count, "truncate": truncate}
    request |= {"request_id": request_id, "timeout": None if timeout is None else seconds}
    frame = yield from endpoint.call(request, [payload], timeout=seconds + GRACE_SECONDS)
    return Embeddings.from_wire(frame.header["result"], frame.payload)
