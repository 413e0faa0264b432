"""The blocking client."""

from __future__ import annotations

import builtins
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from gerund.wire.codec import Fields
from gerund.wire.generation import Generated
from gerund.wire.models import ModelInfo, Outputs
from gerund.wire.reports import OverflowGroup, OverflowReport
from gerund.wire.selection import Selection
from gerund_client import loading, overflows
from gerund_client.base import BaseClient
from gerund_client.blocking import BlockingRunner
from gerund_client.generation import GenerationStream, generate, generation_call
from gerund_client.subscription import Subscription

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from gerund.wire.embedding import Embeddings, Text


class Client(BaseClient):
    """Connects on its first call, and again on the first call after the connection is lost.

    Threads may share a client. Every failure is a `GerundError`.
    """

    def __init__(self, socket_path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(socket_path)
        self._run = BlockingRunner().run

    def load(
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
        """Upload a model, and return when it can serve.

        `path` is an `.onnx` or `.gem` file, a model's folder or `hf:OWNER/NAME`. `onnx_file` picks
        among a folder's ONNX files. A model of the same name serves until then, and stays if this
        fails, as it does if the answers to the recording in `verify` differ by over `tolerance`.
        `options` are the fields of `ModelOptions`.
        """
        operation = loading.load(
            *(self._endpoint, path, name, progress, optimisation, shapes, onnx_file),
            *(verify, tolerance, options),
        )
        return self._run(operation)

    def load_stored(self, name: str) -> ModelInfo:
        """Start a model from the daemon's own copy, with its stored options."""
        return self._run(self._load_stored(name))

    def unload(self, name: str, *, keep_stored: bool = False) -> None:
        """Return when the model's accepted requests have finished and its worker is gone."""
        self._run(self._endpoint.ask("unload", model=name, keep_stored=keep_stored))

    def infer(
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
        """Run the model. The arrays returned are the caller's, and are never overwritten.

        `keep` maps outputs to the inputs that they become: they stay in the worker, and the
        result's `kept`, given to the next call, supplies them once.
        """
        operation = self._inference.infer(name, inputs, outputs, timeout, request_id, keep, kept)
        return self._run(operation)

    @overload
    def generate(
        self,
        name: str,
        prompt: str | Sequence[int] | None = None,
        *,
        stream: Literal[False] = False,
        **options: Any,
    ) -> Generated: ...

    @overload
    def generate(
        self,
        name: str,
        prompt: str | Sequence[int] | None = None,
        *,
        stream: Literal[True],
        **options: Any,
    ) -> GenerationStream: ...

    def generate(
        self,
        name: str,
        prompt: str | Sequence[int] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Generated | GenerationStream:
        """Continue a text or token ids, or answer `messages=`; see docs/generation.md.

        `options` are the fields of `GenerationRequest`, `timeout` and `request_id`.
        """
        call = generation_call(name, prompt=prompt, stream=stream, **options)
        if stream:
            return GenerationStream(self.socket_path, call)
        return self._run(generate(self._endpoint, call))

    def embed(
        self,
        name: str,
        texts: str | Sequence[Text],
        *,
        truncate: bool = True,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Embeddings:
        """A vector for each text. One past the model's limit is cut, or else refused."""
        return self._run(self._embed(name, texts, truncate, timeout, request_id))

    def release(self, name: str, kept: str) -> None:
        """Free kept outputs that no call will use. Closing the client frees them all."""
        self._run(self._endpoint.ask("release", model=name, kept=kept))

    def list(self, *, timeout: float | None = None) -> builtins.list[ModelInfo]:
        return self._run(self._list(timeout))

    def status(self, *, timeout: float | None = None) -> Fields:
        return self._run(self._endpoint.ask("status", timeout))

    def inspect(
        self,
        name: str,
        *,
        plan: bool = False,
        shapes: loading.Shapes | None = None,
        timeout: float | None = None,
    ) -> Fields:
        """The model's kernels, and with `plan` its tasks for `shapes` or the latest request."""
        return self._run(self._inspect(name, plan, shapes, timeout))

    def subscribe(self, name: str, **selection: Any) -> Subscription:
        """Stream the model's tensors or statistics. `selection` has the fields of `Selection`."""
        return Subscription(self.socket_path, name, Selection(**selection))

    def overflows(self, name: str, *, clear: bool = False) -> builtins.list[OverflowGroup]:
        """Operators that made NaN or Inf or faulted, latest first. `clear` then forgets them."""
        return self._run(overflows.groups(self._endpoint, name, clear))

    def overflow_report(self, report_id: str) -> OverflowReport:
        """One of the reports that `overflows` lists, with its arrays."""
        return self._run(overflows.report(self._endpoint, report_id))

    def close(self) -> None:
        """Cancel calls under way and free kept outputs. A later call connects again."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
