"""Talk to gerundd; see docs/python-api.md. numpy, onnx and trio load only when needed."""

from typing import TYPE_CHECKING

from gerund.errors import GerundError
from gerund.wire.models import ModelInfo, ModelOptions, Outputs
from gerund_client.client import Client

if TYPE_CHECKING:
    from gerund_client.async_client import AsyncClient

__all__ = ["AsyncClient", "Client", "GerundError", "ModelInfo", "ModelOptions", "Outputs"]


def __getattr__(name: str) -> object:
    if name != "AsyncClient":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gerund_client.async_client import AsyncClient

    return AsyncClient
