"""The things that `gectl compare` can take tensors from."""

import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from gerund.errors import Code, GerundError
from gerund.format import is_gem
from gerund.format.dump_folder import dumped_steps, read_dump
from gerund.format.model import CompiledModel
from gerund.graph import Array
from gerund.graph.conversion import is_float
from gerund.graph.dtypes import dtype_named
from gerund.runtime.api import LoadOptions, TensorSpec
from gerund.runtime.debug.watchlist import dump_run
from gerund.runtime.loading import load_model
from gerund.runtime.model import LoadedModel
from gerund.runtime.signature import input_specs
from gerund.wire.records import INPUT, Record
from gerund.wire.selection import Selection
from gerund_client.cli.app import App
from gerund_client.cli.debug.report_folder import Start
from gerund_client.cli.model_files import holds_model, onnx_file_of, read_model
from gerund_client.cli.tensor_files import as_input, read_tensors

ONNX_RUNTIME = "onnxruntime"


class Side(Protocol):
    @property
    def title(self) -> str: ...

    def records(self, inputs: Mapping[str, Array], start: Start) -> Iterator[Record]:
        """Operators' outputs with their arrays, in the order of the graph."""


@dataclass(frozen=True)
class Engine:
    """A model, run in this process. It is loaded once, and unloaded when its block ends."""

    app: App
    path: Path
    device: str
    optimisation: int
    _loads: ExitStack = field(default_factory=ExitStack, init=False, repr=False)

    @cached_property
    def compiled(self) -> CompiledModel:
        return read_model(self.app, self.path, self.optimisation)

    @property
    def title(self) -> str:
        return f"{self.path.name} on {self.device}{' at -O0' * (not self.compiled.optimisation)}"

    @property
    def specs(self) -> Sequence[TensorSpec]:
        return input_specs(self.compiled.graph)

    def records(self, inputs: Mapping[str, Array], start: Start) -> Iterator[Record]:
        selection = Selection(ops=["*"], data="tensor")
        variables = start.variables(self._model.snapshot_variables())
        return dump_run(self._model, _fitted(inputs, self.specs), selection, start.seed, variables)

    @cached_property
    def _model(self) -> LoadedModel:
        options = LoadOptions(self.device, guard=False)
        return self._loads.enter_context(load_model(self.compiled, options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loads.close()


@dataclass(frozen=True)
class Saved:
    """A folder from `gectl dump --out`."""

    folder: Path
    step: int | None

    @property
    def title(self) -> str:
        return f"the dump in {self.folder}"

    def steps(self) -> list[int]:
        return dumped_steps(self.folder)

    def inputs(self) -> dict[str, Array]:
        """Those of the request, if the dump covered them."""
        records = read_dump(self.folder, self.step)
        return {
            r.tensor_name: r.array for r in records if r.op_type == INPUT and r.array is not None
        }

    def records(self, inputs: Mapping[str, Array], start: Start) -> Iterator[Record]:
        return (record for record in read_dump(self.folder, self.step) if record.io != "buffer")


@dataclass(frozen=True)
class Activations:
    """An `.npz` of what PyTorch's modules returned, by their names. It may hold the inputs too."""

    path: Path

    @property
    def title(self) -> str:
        return f"the activations in {self.path.name}"

    @cached_property
    def _arrays(self) -> Mapping[str, Array]:
        return read_tensors(self.path)

    def inputs(self, specs: Sequence[TensorSpec]) -> dict[str, Array]:
        held = (spec for spec in specs if spec.name in self._arrays)
        return {s.name: as_input(s.name, self._arrays[s.name], dtype_named(s.dtype)) for s in held}

    def records(self, inputs: Mapping[str, Array], start: Start) -> Iterator[Record]:
        return (Record("tensor", tensor_name=n, array=a) for n, a in self._arrays.items())


@dataclass(frozen=True)
class OnnxRuntime:
    """With every value made an output, and no optimisation of its own."""

    path: Path

    def __post_init__(self) -> None:
        if problem := self.obstacle(self.path):
            raise GerundError(Code.UNSUPPORTED, problem)

    @staticmethod
    def obstacle(path: Path) -> str | None:
        if is_gem(path) or (path.is_dir() and not holds_model(path)):
            return f"ONNX Runtime needs an ONNX file, which {path} is not"
        if not importlib.util.find_spec(ONNX_RUNTIME):
            return "ONNX Runtime is not installed; `pip install onnxruntime` adds it"
        return None

    @property
    def title(self) -> str:
        return f"{self.path.name} on ONNX Runtime"

    def records(self, inputs: Mapping[str, Array], start: Start) -> Iterator[Record]:
        session, names = self._session
        with _onnx_runtime_errors():
            results = session.run(names, dict(inputs))
        for name, array in zip(names, results, strict=True):
            if isinstance(array, np.ndarray):
                yield Record("tensor", tensor_name=name, array=array)

    @cached_property
    def _session(self) -> tuple[Any, list[str]]:
        """With the names of its values."""
        # Otherwise it reports its use to Microsoft.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnx
        import onnxruntime

        file = onnx_file_of(self.path)
        model = onnx.load(file, load_external_data=False)
        declared = {output.name for output in model.graph.output}
        made = {name: node for node in model.graph.node for name in node.output if name}
        names = [name for name, node in made.items() if node.op_type != "Constant"]
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in declared)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        folder_key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder_key, str(file.absolute().parent))
        with _onnx_runtime_errors():
            content, providers = model.SerializeToString(), ["CPUExecutionProvider"]
            return onnxruntime.InferenceSession(content, options, providers), names


@contextmanager
def _onnx_runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It has a class for each of its status codes.
        raise GerundError(Code.UNSUPPORTED, f"ONNX Runtime failed: {error}".strip()) from error


def _fitted(inputs: Mapping[str, Array], specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """A float16 twin of a float32 model takes the same inputs, rounded."""
    floats = {spec.name: spec.dtype for spec in specs if is_float(np.dtype(spec.dtype))}
    with np.errstate(over="ignore"):
        return {
            name: array.astype(floats[name]) if name in floats and is_float(array.dtype) else array
            for name, array in inputs.items()
        }
