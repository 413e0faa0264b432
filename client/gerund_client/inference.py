"""The `infer` operation, and how its tensors travel."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields
from gerund.wire.messages import check_keys
from gerund.wire.models import Outputs
from gerund.wire.tensors import SHARED_BYTES, Array, aligned, as_tensor, describe, pack, unpack
from gerund_client.operations import GRACE_SECONDS, Endpoint, Operation
from gerund_client.shared_memory import BlockPool, SharedBlock

_MAY_STILL_RUN = frozenset(
    {
        Code.DEADLINE_EXCEEDED,
        Code.CANCELLED,
        Code.UNAVAILABLE,
        Code.PROTOCOL_ERROR,
        Code.INTERNAL,
        Code.WORKER_FAILED,
    }
)


class Inference:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._input_pool, self._output_pool = BlockPool(), BlockPool()
        # By model: the most bytes of large outputs that it has returned lately.
        self._expected: dict[str, int] = {}

    def infer(
        self,
        name: str,
        inputs: Mapping[str, ArrayLike],
        outputs: Sequence[str] | None,
        timeout: float | None,
        request_id: str | None,
        keep: Mapping[str, str] | None,
        kept: str | None,
    ) -> Operation[Outputs]:
        request = _request(name, outputs, timeout, request_id, keep, kept)
        leases: list[tuple[SharedBlock, Array]] = []
        buffers = self._place_inputs(request, inputs, leases)
        if (expected := self._expected.get(name)) and (lease := self._output_pool.take(expected)):
            request["output_file"] = len(leases)
            leases.append(lease)
        files = [block.file for block, _ in leases] if leases else ()
        wait = math.inf if timeout is None else timeout + GRACE_SECONDS
        try:
            frame = yield from self._endpoint.call(request, buffers, files, wait)
        except BaseException as error:
            if not isinstance(error, GerundError) or error.code in _MAY_STILL_RUN:
                for block, _ in leases:
                    self._input_pool.retire(block)
                    self._output_pool.retire(block)
            raise
        result = frame.header["result"]
        arrays = unpack(result["outputs"], frame.payload, lambda index: leases[index][1])
        if expected or len(frame.payload) >= SHARED_BYTES:
            self._expected[name] = max(_large_bytes(arrays), (expected or 0) * 7 // 8)
        return Outputs(arrays, result)

    def _place_inputs(
        self,
        request: Fields,
        inputs: Mapping[str, ArrayLike],
        leases: list[tuple[SharedBlock, Array]],
    ) -> list[Buffer]:
        check_keys("inputs", inputs)
        small: dict[str, Array] = {}
        large: dict[str, Array] = {}
        for name, value in inputs.items():
            array = as_tensor(name, value)
            (large if _is_shared(array) else small)[name] = array
        lease = self._input_pool.take(_large_bytes(large)) if large else None
        request["inputs"], buffers = pack(small if lease else small | large)
        if lease:
            leases.append(lease)
            offset = 0
            for name, array in large.items():
                np.copyto(np.ndarray(array.shape, array.dtype, lease[1], offset), array)
                request["inputs"][name] = describe(array, offset) | {"file": 0}
                offset += aligned(array.nbytes)
        return buffers


def _is_shared(array: Array) -> bool:
    """Large arrays of numbers travel in shared memory, and strings always inline."""
    return array.nbytes >= SHARED_BYTES and not array.dtype.hasobject


def _large_bytes(arrays: Mapping[str, Array]) -> int:
    return sum([aligned(a.nbytes) for a in arrays.values() if _is_shared(a)])


def _request(
    name: str,
    outputs: Sequence[str] | None,
    timeout: float | None,
    request_id: str | None,
    keep: Mapping[str, str] | None,
    kept: str | None,
) -> Fields:
    request: Fields = {"op": "infer", "model": name}
    if outputs is not None:
        request["outputs"] = [outputs] if isinstance(outputs, str) else list(outputs)
    if timeout is not None:
        if not timeout >= 0:
            raise GerundError(Code.INVALID_ARGUMENT, f"timeout must be 0 or more, not {timeout}")
        request["timeout"] = float(timeout)
    if request_id is not None:
        request["request_id"] = request_id
    if keep:
        request["keep"] = dict(keep)
        check_keys("keep", keep)
    if kept is not None:
        request["kept"] = kept
    return request
