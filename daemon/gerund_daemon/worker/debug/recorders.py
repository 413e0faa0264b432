"""The worker's side of recordings: sends the daemon each request with its answer."""

import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gerund.graph import Array
from gerund.runtime.api import RunResult
from gerund.wire.codec import Fields
from gerund.wire.exchanges import Exchange
from gerund_daemon.worker.debug.triage import Emit


class Recorders:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        # The most bytes that each takes.
        self._limits: dict[str, int] = {}

    def control(self, op: str, fields: Fields) -> Fields:
        if op == "record":
            self._limits[fields["key"]] = fields["max_bytes"]
        else:
            self._limits.pop(fields["key"], None)
        return {}

    def note(
        self,
        inputs: Mapping[str, Array],
        variables: Mapping[str, Array],
        result: RunResult,
        request_ids: Sequence[str],
    ) -> None:
        """Call it before the reply, after which the client may reuse its shared memory."""
        if not self._limits:
            return
        for ids, (asked, answered) in _apart(request_ids, inputs, result.outputs):
            exchange = Exchange(asked, answered, variables, result.seed, ids, time.time())
            buffers = exchange.to_buffers()
            size = sum(map(len, buffers))
            event = {"exchange": {"keys": list(self._limits), "size": size}}
            self._emit(event, buffers if size <= max(self._limits.values()) else ())


def _apart(
    request_ids: Sequence[str], *groups: Mapping[str, Array]
) -> Iterator[tuple[Sequence[str], Sequence[Mapping[str, Array]]]]:
    """Each request's rows of a batch. One that does not divide evenly stays whole."""
    count = len(request_ids)
    if count < 2 or any(len(array) % count for group in groups for array in group.values()):
        yield request_ids, groups
        return
    split = [{name: np.split(array, count) for name, array in group.items()} for group in groups]
    for index, request_id in enumerate(request_ids):
        yield [request_id], [{name: rows[index] for name, rows in g.items()} for g in split]
