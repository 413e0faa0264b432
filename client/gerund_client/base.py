"""What `Client` and `AsyncClient` share."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gerund.wire.codec import Fields
from gerund.wire.messages import check_keys
from gerund.wire.models import ModelInfo
from gerund_client.operations import Endpoint, Operation

if TYPE_CHECKING:
    from gerund.wire.embedding import Embeddings
    from gerund_client.inference import Inference


class BaseClient:
    def __init__(self, socket_path: str | os.PathLike[str] | None = None) -> None:
        self._endpoint = Endpoint(socket_path)

    @property
    def socket_path(self) -> Path:
        return self._endpoint.path

    @cached_property
    def _inference(self) -> "Inference":
        from gerund_client.inference import Inference

        return Inference(self._endpoint)

    def _embed(
        self,
        name: str,
        texts: object,
        truncate: bool,
        timeout: float | None,
        request_id: str | None,
    ) -> Operation["Embeddings"]:
        from gerund_client.embedding import embed

        return embed(self._endpoint, name, texts, truncate, timeout, request_id)

    def _list(self, timeout: float | None) -> Operation[list[ModelInfo]]:
        result = yield from self._endpoint.ask("list", timeout)
        return [ModelInfo.from_wire(model) for model in result["models"]]

    def _load_stored(self, name: str) -> Operation[ModelInfo]:
        result = yield from self._endpoint.ask("load_stored", model=name)
        return ModelInfo.from_wire(result["model"])

    def _inspect(
        self,
        name: str,
        plan: bool,
        shapes: Mapping[str, Iterable[int]] | None,
        timeout: float | None,
    ) -> Operation[Fields]:
        sizes = {key: [int(size) for size in shape] for key, shape in (shapes or {}).items()}
        check_keys("shapes", sizes)
        return self._endpoint.ask("inspect", timeout, model=name, plan=plan, shapes=sizes)

    def _close(self) -> None:
        self._endpoint.close()
        self.__dict__.pop("_inference", None)
