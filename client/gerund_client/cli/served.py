"""What the commands need to know about a model in the daemon."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from gerund.runtime.api import TensorSpec
from gerund_client import Client
from gerund_client.cli.app import ANSWER_SECONDS


def specs_of(descriptions: Iterable[Mapping[str, Any]]) -> list[TensorSpec]:
    return [
        TensorSpec(
            d["name"], d["dtype"], None if d["shape"] is None else tuple(d["shape"]), d["optional"]
        )
        for d in descriptions
    ]


def time_left(timeout: float | None, spent: float) -> float | None:
    return None if timeout is None else max(timeout - spent, 0)


def input_specs(client: Client, name: str, timeout: float | None = None) -> list[TensorSpec]:
    started = time.monotonic()
    for model in client.list(timeout=timeout or ANSWER_SECONDS):
        if model.name == name and model.state == "ready":
            return specs_of(model.inputs)
    # This waits for a model that is starting, and otherwise says why there is none.
    found = client.inspect(name, timeout=time_left(timeout, time.monotonic() - started))
    return specs_of(found["model"]["inputs"])
