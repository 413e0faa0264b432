"""From a model's source to a compiled model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import onnx

from gerund.compiler.importer import import_model
from gerund.compiler.onnx_file import read_onnx
from gerund.format.model import CompiledModel
from gerund.graph import Graph
from gerund.ops import infer_types

ModelSource: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | Graph


def compile_model(
    source: ModelSource,
    *,
    optimisation: int = 1,
    shapes: Iterable[Mapping[str, Sequence[int]]] = (),
    reference: bool = True,
) -> CompiledModel:
    if isinstance(source, Graph):
        imported = source.copy()
        infer_types(imported)
    elif isinstance(source, onnx.ModelProto):
        imported = import_model(source, None, reference=reference)
    else:
        imported = import_model(read_onnx(Path(source)), Path(source).parent, reference=reference)
    planned = [{name: tuple(sizes) for name, sizes in entry.items()} for entry in shapes]
    return CompiledModel(imported.copy(), imported, optimisation, planned)
