"""Inference requests on their way through the daemon, which never looks at their tensors."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields
from gerund.wire.link import OpenFile
from gerund.wire.messages import optional, optional_list, required
from gerund_daemon.settings import Limits, over_limit

# A result and its payload, or why there is none.
Outcome: TypeAlias = tuple[Fields, Buffer] | GerundError

_MAX_REQUEST_ID = 256


@dataclass(slots=True, eq=False)
class Job:
    # What the worker is told.
    fields: Fields
    buffers: Sequence[Buffer]
    files: Sequence[OpenFile]
    # Bytes of input, inline or shared.
    size: int
    timeout: float
    # Called once. None afterwards, though the worker may still be running the job.
    reply: Callable[[Outcome], None] | None
    arrived: float = 0.0
    started: float = 0.0
    # Set while a deployment has the job.
    abort: "Callable[[Job, GerundError], None] | None" = field(default=None, repr=False)

    @property
    def deadline(self) -> float:
        return self.arrived + self.timeout

    def cancel(self) -> None:
        if self.abort:
            self.abort(self, GerundError(Code.CANCELLED, "the request was cancelled"))

    def batch_key(self) -> tuple[Hashable, int]:
        """What jobs must share to run as one, or None; and this job's rows."""
        inputs = self.fields["inputs"]
        firsts = {tensor["shape"][0] if tensor["shape"] else 0 for tensor in inputs.values()}
        if "keep" in self.fields or "kept" in self.fields or len(firsts) != 1 or min(firsts) < 1:
            return None, 0
        tensors = frozenset((name, t["dtype"], tuple(t["shape"])) for name, t in inputs.items())
        outputs = self.fields.get("outputs")
        return (tensors, None if outputs is None else tuple(outputs)), firsts.pop()


def read_job(
    request: Fields,
    buffers: Sequence[Buffer],
    files: Sequence[OpenFile],
    *,
    session: int,
    default_id: str,
    limits: Limits,
    reply: Callable[[Outcome], None],
) -> Job:
    """Check an `infer` request as far as the daemon relies on it. The worker checks the rest."""
    inputs = required(request, "inputs", dict)
    size = sum(map(len, buffers))
    for name, tensor in inputs.items():
        if type(name) is not str or type(tensor) is not dict:
            raise GerundError(Code.INVALID_ARGUMENT, "'inputs' must map names to tensors")
        required(tensor, "dtype", str)
        if optional_list(tensor, "shape", int) is None:
            raise GerundError(Code.INVALID_ARGUMENT, f"the tensor {name!r} has no shape")
        tensor_size = required(tensor, "size", int)
        if tensor_size > limits.max_tensor_bytes:
            raise over_limit(
                f"the bytes of {name!r} number", tensor_size, limits, "max_tensor_bytes"
            )
        if "file" in tensor:
            size += max(tensor_size, 0)
    request_id = optional(request, "request_id", str) or default_id
    if len(request_id) > _MAX_REQUEST_ID:
        raise GerundError(
            Code.INVALID_ARGUMENT, f"a request id has at most {_MAX_REQUEST_ID} characters"
        )
    timeout = optional(request, "timeout", float)
    if timeout is not None and not timeout >= 0:
        raise GerundError(Code.INVALID_ARGUMENT, f"'timeout' must be 0 or more, not {timeout}")
    fields: Fields = {"op": "infer", "session": session, "request_id": request_id, "inputs": inputs}
    if (outputs := optional_list(request, "outputs", str)) is not None:
        fields["outputs"] = outputs
    for key, kind in (("keep", dict), ("kept", str), ("output_file", int)):
        if key in request and (value := optional(request, key, kind)) is not None:
            fields[key] = value
    return Job(fields, buffers, files, size, math.inf if timeout is None else timeout, reply)
