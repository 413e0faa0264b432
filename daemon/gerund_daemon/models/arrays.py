"""Inference on arrays, for front ends inside the daemon."""

import secrets
from collections.abc import Mapping, Sequence

import trio

from gerund.errors import GerundError
from gerund.wire.models import Outputs
from gerund.wire.tensors import Array, as_tensor, pack, unpack
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.serving.jobs import Outcome, read_job


async def infer_arrays(
    manager: ModelManager,
    name: str,
    inputs: Mapping[str, Array],
    *,
    outputs: Sequence[str] | None = None,
    timeout: float | None = None,
    request_id: str | None = None,
) -> Outputs:
    """Cancelling the caller cancels the request."""
    deployment = manager.deployment(name)
    descriptions, buffers = pack({key: as_tensor(key, value) for key, value in inputs.items()})
    request = {
        "inputs": {key: d | {"shape": list(d["shape"])} for key, d in descriptions.items()},
        "outputs": None if outputs is None else list(outputs),
        "timeout": timeout,
        "request_id": request_id,
    }
    reply, replies = trio.open_memory_channel[Outcome](1)
    job = read_job(
        request,
        buffers,
        (),
        session=0,
        default_id=secrets.token_hex(8),
        limits=manager.settings.limits,
        reply=reply.send_nowait,
    )
    deployment.submit(job)
    try:
        outcome = await replies.receive()
    finally:
        job.cancel()
    if isinstance(outcome, GerundError):
        raise GerundError(outcome.code, outcome.message)
    result, payload = outcome
    return Outputs(unpack(result["outputs"], payload), result)
