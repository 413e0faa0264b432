"""The engine in-process, with no daemon."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Self

from gerund.drivers import usable_precision
from gerund.errors import Code, GerundError
from gerund.format import is_gem, read_gem
from gerund.format.model import CompiledModel
from gerund.graph import Array, Graph
from gerund.runtime.api import LoadOptions
from gerund.runtime.loading import load_model
from gerund.runtime.model import LoadedModel
from gerund.runtime.state import KeptValues, Variables
from gerund.wire.devices import parse_devices
from gerund.wire.precision import BF16_UNAVAILABLE, check_precision

if TYPE_CHECKING:
    from onnx import ModelProto


class SessionOutputs(dict[str, Array]):
    """Output arrays by name."""

    # With `keep`: the token that stands for what stayed in the session.
    kept: str | None = None


@dataclass(slots=True)
class _Entry:
    compiled: CompiledModel
    loaded: LoadedModel | None = None
    kept: KeptValues | None = None
    removed: bool = False
    # Held while the graph is built or run, so that removing it waits.
    lock: threading.Lock = field(default_factory=threading.Lock)


class Session:
    """Graphs on one device that share their variables. Any thread may call any method."""

    def __init__(
        self,
        device: str = "cpu",
        *,
        threads: int | None = None,
        cut: str | None = None,
        tf32: bool = False,
        strassen: bool = True,
        precision: str = "fp32",
    ) -> None:
        parse_devices(device)
        check_precision(precision)
        if usable_precision(device, precision) != precision:
            warnings.warn(BF16_UNAVAILABLE, RuntimeWarning, stacklevel=2)
        self._options = LoadOptions(
            device, threads, cut=cut, tf32=tf32, strassen=strassen, precision=precision
        )
        self._variables = Variables()
        self._graphs: dict[Hashable, _Entry] = {}

    def add_graph(
        self,
        graph_id: Hashable,
        model: str | os.PathLike[str] | ModelProto | Graph | CompiledModel,
        *,
        optimisation: int = 1,
    ) -> None:
        """Compile a model and keep it under a new id. A `.gem` keeps its own optimisation."""
        entry = _Entry(open_model(model, optimisation))
        if self._graphs.setdefault(graph_id, entry) is not entry:
            raise GerundError(Code.ALREADY_EXISTS, f"the session already has graph {graph_id!r}")

    def build_graph(self, graph_id: Hashable) -> None:
        """Compile kernels and pack weights now instead of at the first run."""
        entry = self._entry(graph_id)
        with entry.lock:
            self._built(graph_id, entry)

    def run_graph(
        self,
        graph_id: Hashable,
        inputs: Mapping[str, Array],
        *,
        outputs: Collection[str] | None = None,
        keep: Mapping[str, str] | None = None,
        kept: str | None = None,
    ) -> SessionOutputs:
        """The outputs by name, in arrays that are the caller's.

        `keep` maps outputs, or inputs that stay as they are, to inputs of a later call. They stay
        in the session, and the result's `kept` is the token that gives them to that call.
        """
        entry = self._entry(graph_id)
        with entry.lock:
            model = self._built(graph_id, entry)
            if not keep and kept is None:
                return SessionOutputs(model.run(inputs, outputs=outputs).outputs)
            entry.kept = entry.kept or KeptValues(model.inputs, model.outputs)
            call = entry.kept.begin(None, kept, keep or {}, inputs, outputs)
            found = model.run(call.inputs, outputs=call.computed, caches=call.caches).outputs
            shared = call.keep.keys() | call.caches.buffers.keys()
            results = SessionOutputs(
                (name, found[name].copy() if name in shared else found[name])
                for name in call.returned
            )
            results.kept = entry.kept.commit(call, found)
            return results

    async def run_graph_async(
        self,
        graph_id: Hashable,
        inputs: Mapping[str, Array],
        *,
        outputs: Collection[str] | None = None,
        keep: Mapping[str, str] | None = None,
        kept: str | None = None,
    ) -> SessionOutputs:
        """`run_graph` for trio. A run that has started finishes before a cancellation is seen."""
        import trio

        return await trio.to_thread.run_sync(
            partial(self.run_graph, graph_id, inputs, outputs=outputs, keep=keep, kept=kept)
        )

    def release(self, graph_id: Hashable, kept: str) -> None:
        """Free what a token stands for. One that is used up or unknown is no error."""
        entry = self._entry(graph_id)
        with entry.lock:
            if entry.kept and kept:
                entry.kept.release(None, kept)

    def remove_graph(self, graph_id: Hashable) -> None:
        """Wait for the graph's run, if any, and free it with what it kept. Its variables stay."""
        entry = self._graphs.pop(graph_id, None)
        if entry is None:
            raise _unknown(graph_id)
        with entry.lock:
            entry.removed = True
            if entry.loaded:
                entry.loaded.close()

    def variable(self, name: str) -> Array:
        """A copy of a variable that a built graph has declared."""
        with self._variables.lock:
            if name not in self._variables.arrays:
                raise GerundError(Code.NOT_FOUND, f"the session has no variable {name!r}")
            return self._variables.arrays[name].copy()

    def close(self) -> None:
        for graph_id in list(self._graphs):
            self.remove_graph(graph_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _entry(self, graph_id: Hashable) -> _Entry:
        if (entry := self._graphs.get(graph_id)) is None:
            raise _unknown(graph_id)
        return entry

    def _built(self, graph_id: Hashable, entry: _Entry) -> LoadedModel:
        if entry.removed:
            raise _unknown(graph_id)
        if entry.loaded is None:
            entry.loaded = load_model(entry.compiled, self._options, self._variables)
        return entry.loaded


def open_model(
    model: str | os.PathLike[str] | ModelProto | Graph | CompiledModel, optimisation: int = 1
) -> CompiledModel:
    """Read a `.gem`, or compile anything else."""
    if isinstance(model, CompiledModel):
        return model
    if isinstance(model, str | os.PathLike) and is_gem(model):
        return read_gem(model)
    from gerund.compiler import compile_model

    return compile_model(model, optimisation=optimisation)


def _unknown(graph_id: Hashable) -> GerundError:
    return GerundError(Code.NOT_FOUND, f"the session has no graph {graph_id!r}")
