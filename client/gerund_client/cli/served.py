"""What the commands need to know about a model in the daemon."""

from collections.abc import Iterable, Mapping
from typing import Any

from gerund.runtime.api import TensorSpec
from gerund_client import Client
from gerund_client.cli.app import ANSWER_SECONDS


def _specs(descriptions: Iterable[Mapping[str, Any]]) -> list[TensorSpec]:
    return [
        TensorSpec(
            d["name"], d["dtype"], None if d["shape"] is None else tuple(d["shape"]), d["optional"]
        )
        for d in descriptions
    ]


def input_specs(client: Client, name: str) -> list[TensorSpec]:
    for model in client.list(timeout=ANSWER_SECONDS):
        if model.name == name and model.state == "ready":
            return _specs(model.inputs)
    # This waits for a model that is starting, and otherwise says why there is none.
    return _specs(client.inspect(name)["model"]["inputs"])
