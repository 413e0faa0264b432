"""The client for trio."""

from __future__ import annotations

import builtins
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import trio

from gerund.wire.codec import Fields
from gerund.wire.generation import Generated
from gerund.wire.models import ModelInfo, Outputs
from gerund.wire.reports import OverflowGroup, OverflowReport
from gerund.wire.selection import Selection
from gerund_client import loading, overflows
from gerund_client.base import BaseClient
from gerund_client.generation import AsyncGenerationStream, generate, generation_call
from gerund_client.subscription import AsyncSubscription
from gerund_client.trio_runner import TrioRunner

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from gerund.wire.embedding import Embeddings, Text


class AsyncClient(BaseClient):
    """`Client`, awaited. Tasks may share one, and cancelling a call cancels it in the daemon."""

    def __init__(self, socket_path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(socket_path)
        self._run = TrioRunner().run

    async def load(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        *,
        progress: loading.Progress | None = None,
        optimisation: int = 1,
        shapes: Iterable[loading.Shapes] = (),
        onnx_file: str | None = None,
        verify: str | os.PathLike[str] | None = None,
        tolerance: float = loading.VERIFY_TOLERANCE,
        **options: Any,
    ) -> ModelInfo:
        operation = loading.load(
            *(self._endpoint, path, name, progress, optimisation, shapes, onnx_file),
            *(verify, tolerance, options),
        )
        return await self._run(operation)

    async def load_stored(self, name: str) -> ModelInfo:
        return await self._run(self._load_stored(name))

    async def unload(self, name: str, *, keep_stored: bool = False) -> None:
        await self._run(self._endpoint.ask("unload", model=name, keep_stored=keep_stored))

    async def infer(
        self,
        name: str,
        inputs: Mapping[str, ArrayLike],
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        keep: Mapping[str, str] | None = None,
        kept: str | None = None,
    ) -> Outputs:
        operation = self._inference.infer(name, inputs, outputs, timeout, request_id, keep, kept)
        return await self._run(operation)

    @overload
    async def generate(
        self,
        name: str,
        prompt: str | Sequence[int] | None = None,
        *,
        stream: Literal[False] = False,
        **options: Any,
    ) -> Generated: ...

    @overload
    async def generate(
        self,
        name: str,
        prompt: str | Sequence[int] | None = None,
        *,
        stream: Literal[True],
        **options: Any,
    ) -> AsyncGenerationStream: ...

    async def generate(
        self,
        name: str,
        prompt: str | Sequence[int] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Generated | AsyncGenerationStream:
        call = generation_call(name, prompt=prompt, stream=stream, **options)
        if stream:
            return AsyncGenerationStream(self.socket_path, call, TrioRunner())
        return await self._run(generate(self._endpoint, call))

    async def embed(
        self,
        name: str,
        texts: str | Sequence[Text],
        *,
        truncate: bool = True,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Embeddings:
        return await self._run(self._embed(name, texts, truncate, timeout, request_id))

    async def release(self, name: str, kept: str) -> None:
        await self._run(self._endpoint.ask("release", model=name, kept=kept))

    async def list(self, *, timeout: float | None = None) -> builtins.list[ModelInfo]:
        return await self._run(self._list(timeout))

    async def status(self, *, timeout: float | None = None) -> Fields:
        return await self._run(self._endpoint.ask("status", timeout))

    async def inspect(
        self,
        name: str,
        *,
        plan: bool = False,
        shapes: loading.Shapes | None = None,
        timeout: float | None = None,
    ) -> Fields:
        return await self._run(self._inspect(name, plan, shapes, timeout))

    def subscribe(self, name: str, **selection: Any) -> AsyncSubscription:
        """Use it in `async with`, or await it."""
        return AsyncSubscription(self.socket_path, name, Selection(**selection), TrioRunner())

    async def overflows(self, name: str, *, clear: bool = False) -> builtins.list[OverflowGroup]:
        return await self._run(overflows.groups(self._endpoint, name, clear))

    async def overflow_report(self, report_id: str) -> OverflowReport:
        return await self._run(overflows.report(self._endpoint, report_id))

    async def aclose(self) -> None:
        self._close()
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
