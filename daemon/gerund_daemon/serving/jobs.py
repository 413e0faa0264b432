"""Inference requests on their way through the daemon, which never looks at their tensors."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TypeAlias

import msgpack

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.embedding import MOST_TEXTS
from gerund.wire.generation import GenerationRequest
from gerund.wire.link import OpenFile
from gerund.wire.messages import optional, optional_list, required
from gerund_daemon.serving.budget import Claim
from gerund_daemon.system.settings import Limits, over_limit

# A result and its payload, or why there is none.
Outcome: TypeAlias = tuple[Fields, Buffer] | GerundError

_MAX_REQUEST_ID = 256
_OPTIONAL: Mapping[str, type] = MappingProxyType(
    {
        "outputs": list,
        "timeout": float,
        "request_id": str,
        "keep": dict,
        "kept": str,
        "output_file": int,
    }
)


@dataclass(slots=True, eq=False)
class Job:
    # What the worker is told.
    fields: Fields
    buffers: Sequence[Buffer]
    files: Sequence[OpenFile]
    # Bytes of input, inline or shared.
    size: int
    # Holds those bytes until the job ends.
    claim: Claim
    timeout: float
    # Called once. None afterwards, though the worker may still be running the job.
    reply: Callable[[Outcome], None] | None
    # Gets each item that the worker sends before its answer. Raising GerundError ends the job.
    on_item: Callable[[Frame], None] | None = None
    arrived: float = 0.0
    started: float = 0.0
    # How many inferences it counts as.
    rows: int = 1
    # Set while a deployment has the job.
    abort: "Callable[[Job, GerundError], None] | None" = field(default=None, repr=False)

    @property
    def deadline(self) -> float:
        return self.arrived + self.timeout

    @property
    def generates(self) -> bool:
        return bool(self.fields["op"] == "generate")

    @property
    def embeds(self) -> bool:
        return bool(self.fields["op"] == "embed")

    def cancel(self) -> None:
        if self.abort:
            self.abort(self, GerundError(Code.CANCELLED, "the request was cancelled"))

    def batch_key(self) -> tuple[Hashable, int]:
        """What jobs must share to run as one, or None; and this job's rows."""
        inputs, outputs = self.fields["inputs"], self.fields.get("outputs")
        try:
            (rows,) = {tensor["shape"][0] for tensor in inputs.values()}
            tensors = frozenset((name, t["dtype"], *t["shape"]) for name, t in inputs.items())
        except (ValueError, TypeError, LookupError):
            # Running alone, it gets the worker's own account of what is wrong.
            return None, 0
        if "keep" in self.fields or "kept" in self.fields or type(rows) is not int or rows < 1:
            return None, 0
        return (tensors, None if outputs is None else tuple(outputs)), rows


def read_job(
    request: Fields,
    buffers: Sequence[Buffer],
    files: Sequence[OpenFile],
    *,
    session: int,
    default_id: str,
    limits: Limits,
    claim: Claim,
    reply: Callable[[Outcome], None],
) -> Job:
    """Check an `infer` request as far as the daemon relies on it. The worker checks the rest."""
    inputs = required(request, "inputs", dict)
    size = sum(map(len, buffers))
    for name, tensor in inputs.items():
        if type(tensor) is not dict or type(tensor_size := tensor.get("size")) is not int:
            raise GerundError(Code.INVALID_ARGUMENT, f"the input {name!r} is no tensor with a size")
        if tensor_size > limits.max_tensor_bytes:
            raise over_limit(
                f"the bytes of {name!r} number", tensor_size, limits, "max_tensor_bytes"
            )
        if "file" in tensor:
            size += max(tensor_size, 0)
    fields: Fields = {"op": "infer", "session": session, "request_id": default_id, "inputs": inputs}
    if not _OPTIONAL.keys().isdisjoint(request):
        fields.update(_optional_fields(request))
    return Job(fields, buffers, files, size, claim, fields.get("timeout", math.inf), reply)


def read_generation(
    wanted: GenerationRequest,
    request: Fields,
    *,
    session: int,
    default_id: str,
    claim: Claim,
    reply: Callable[[Outcome], None],
) -> Job:
    """Making `wanted` has checked it. `request` may add a `timeout` and a `request_id`."""
    asked = wanted.to_wire()
    fields: Fields = {"op": "generate", "session": session, "request_id": default_id}
    fields |= _optional_fields({key: request.get(key) for key in ("timeout", "request_id")})
    size = len(msgpack.packb(asked))
    return Job(fields | asked, (), (), size, claim, fields.get("timeout", math.inf), reply)


def read_embedding(
    request: Fields,
    texts: Buffer,
    *,
    default_id: str,
    claim: Claim,
    reply: Callable[[Outcome], None],
) -> Job:
    """Check an `embed` request's header. The worker checks its texts."""
    if not 0 < (count := required(request, "count", int)) <= MOST_TEXTS:
        raise GerundError(Code.INVALID_ARGUMENT, f"'count' must be 1 to {MOST_TEXTS}, not {count}")
    truncate = optional(request, "truncate", bool) is not False
    fields: Fields = {"op": "embed", "request_id": default_id, "count": count, "truncate": truncate}
    fields |= _optional_fields({key: request.get(key) for key in ("timeout", "request_id")})
    return Job(fields, (texts,), (), len(texts), claim, fields.get("timeout", math.inf), reply)


def _optional_fields(request: Fields) -> Fields:
    given = [key for key in _OPTIONAL if request.get(key) is not None]
    fields: Fields = {key: optional(request, key, _OPTIONAL[key]) for key in given}
    optional_list(fields, "outputs", str)
    if len(fields.get("request_id", "")) > _MAX_REQUEST_ID:
        raise GerundError(
            Code.INVALID_ARGUMENT, f"a request id has at most {_MAX_REQUEST_ID} characters"
        )
    if not fields.get("timeout", 0) >= 0:
        raise GerundError(Code.INVALID_ARGUMENT, "'timeout' must be 0 or more")
    return fields
