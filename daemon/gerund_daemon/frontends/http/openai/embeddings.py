"""`/v1/embeddings`."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.embedding import Embeddings, pack_texts, pack_vectors
from gerund_daemon.frontends.http.json_bodies import read_json
from gerund_daemon.frontends.http.messages import JSON, Request, Response
from gerund_daemon.frontends.http.openai.models import find_model
from gerund_daemon.frontends.http.openai.parameters import Parameters, shown
from gerund_daemon.frontends.inference_protocol.requests import invalid
from gerund_daemon.models.gateway import Gateway

# So many numbers are written as text in about a millisecond, and as base64 a hundred times as many.
_LIGHT_NUMBERS = 2048


@dataclass(frozen=True, slots=True)
class _Asked:
    model: str
    count: int
    texts: bytes
    as_base64: bool
    dimensions: int | None
    truncate: bool | None


async def embeddings(gateway: Gateway, request: Request) -> Response:
    asked = await read_json(request, _read)
    request.drop_body()
    model = find_model(gateway.manager, asked.model)
    fields = {"count": asked.count, "truncate": asked.truncate}
    found = await gateway.embed(model, fields, asked.texts, request.claim)
    if asked.dimensions not in (None, size := found.vectors.shape[1]):
        message = f"'dimensions' can only be {size} for this model, not {asked.dimensions}"
        raise GerundError(Code.UNSUPPORTED, message)
    if not np.isfinite(found.vectors).all():
        message = f"an embedding holds NaN or Inf; see `gectl overflow {model}`"
        raise GerundError(Code.NON_FINITE, message)
    if found.vectors.size <= _LIGHT_NUMBERS * (100 if asked.as_base64 else 1):
        body = _body(model, found, asked.as_base64, lambda: None)
    else:
        check = trio.from_thread.check_cancelled
        body = await trio.to_thread.run_sync(_body, model, found, asked.as_base64, check)
    return Response([body], {"content-type": JSON, "x-request-id": found.request_id})


def _read(fields: Fields) -> _Asked:
    given = Parameters(fields)
    model, texts = given.take("model", str, required=True), given.take("input", required=True)
    if (encoding := given.take("encoding_format", str)) not in (None, "float", "base64"):
        raise invalid(f"'encoding_format' must be float or base64, not {shown(encoding)}")
    dimensions, truncate = given.take("dimensions", int), given.take("truncate", bool)
    given.finish()
    if isinstance(texts, list) and texts and type(texts[0]) is int:
        texts = [texts]
    return _Asked(model, *pack_texts(texts, "input"), encoding == "base64", dimensions, truncate)


def _body(model: str, found: Embeddings, as_base64: bool, check: Callable[[], None]) -> bytes:
    """Written a vector at a time, since the JSON encoder holds the interpreter lock."""
    truncated, entries = set(found.truncated), []
    for index, vector in enumerate(found.vectors):
        check()
        numbers = base64.b64encode(pack_vectors(vector)).decode() if as_base64 else vector.tolist()
        entry = {"object": "embedding", "index": index, "embedding": numbers}
        entries.append(json.dumps(entry | {"truncated": index in truncated}))
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(found.tokens))
    rest = json.dumps({"object": "list", "model": model, "usage": usage})
    return f'{{"data": [{", ".join(entries)}], {rest[1:]}'.encode()
