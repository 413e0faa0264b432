"""From a model's source to a compiled model."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import onnx

from gerund.compiler.built import adopt_graph
from gerund.compiler.folders.layout import choose_onnx, list_files
from gerund.compiler.folders.settings import ModelFolder
from gerund.compiler.importer import import_model
from gerund.compiler.lfs import refuse_lfs_pointer
from gerund.compiler.onnx_file import external_locations, read_onnx
from gerund.compiler.passes import PIPELINE
from gerund.errors import Code, GerundError
from gerund.format.gem import file_error
from gerund.format.model import CompiledModel
from gerund.format.text import TextSettings
from gerund.format.validation import check_shape_set, check_tensors_in_and_out
from gerund.graph import Graph
from gerund.graph.pass_driver import PassReport, run_passes
from gerund.graph.text import format_graph
from gerund.ops import infer_types


def compile_model(
    source: str | os.PathLike[str] | onnx.ModelProto | Graph,
    *,
    optimisation: int = 1,
    shapes: Iterable[Mapping[str, Sequence[int]]] = (),
    reference: bool = True,
    max_rewrites: int | None = None,
    on_pass: Callable[[PassReport, Graph], None] | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
    before_reading: Callable[[Path], None] | None = None,
    containers: bool = False,
    onnx_file: str | None = None,
) -> CompiledModel:
    """Import, check and optimise a model. The source is not changed.

    `shapes` are sets of input shapes to plan at load. Without `reference`, operators that only
    `onnx.reference` can run are refused. `on_pass` sees the live graph after each pass, which
    `dump_dir` gets as text. `progress` is told of each stage, and `before_reading` of each file,
    and each folder's listing, that the result depends on. With `containers`, inputs and outputs
    may be sequences and optionals, which only `gerund.backend` passes in and out. If the source is
    a model's folder, `onnx_file` picks among its ONNX files.
    """
    if optimisation not in (0, 1):
        raise GerundError(Code.INVALID_ARGUMENT, f"optimisation is 0 or 1, not {optimisation!r}")
    if max_rewrites is not None and max_rewrites < 0:
        raise GerundError(Code.INVALID_ARGUMENT, f"cannot stop after {max_rewrites} rewrites")
    announce = progress or (lambda _: None)
    announce("Importing the model")
    note = before_reading or (lambda _: None)
    text = None
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112
        source, text = _open_folder(Path(source), onnx_file, note)
    elif onnx_file is not None:
        message = f"the ONNX file {onnx_file!r} can only be chosen from a folder"
        raise GerundError(Code.INVALID_ARGUMENT, message)
    imported = _import(source, reference, note)
    if text:
        _keep_whole_caches(imported)
    if not containers:
        check_tensors_in_and_out(imported)
    planned = [{name: tuple(map(int, sizes)) for name, sizes in s.items()} for s in shapes]
    for shape_set in planned:
        check_shape_set(imported, shape_set, Code.INVALID_ARGUMENT)
    _dump(dump_dir, "00-import", imported)
    graph = imported.copy()
    if optimisation:
        announce(f"Optimising {len(graph)} nodes")
        for number, report in enumerate(run_passes(graph, PIPELINE, max_rewrites), 1):
            announce(f"Optimising {report.nodes_after} nodes, round {report.round}")
            _dump(dump_dir, f"{number:02}-{report.name}", graph)
            if on_pass:
                on_pass(report, graph)
        infer_types(graph)
    return CompiledModel(graph, imported, optimisation, planned, text=text)


def _keep_whole_caches(graph: Graph) -> None:
    """Generation goes back to prefixes, which a cache that evicts has lost. The window stays."""
    if evicting := [node for node in graph.walk() if node.attrs.get("sliding_window_cache")]:
        for node in evicting:
            del node.attrs["sliding_window_cache"]
        infer_types(graph)


def optimised(imported: Graph) -> Graph:
    """A copy of a checked and typed graph, after all the passes."""
    graph = imported.copy()
    for _ in run_passes(graph, PIPELINE):
        pass
    infer_types(graph)
    return graph


def _open_folder(
    folder: Path, wanted: str | None, before_reading: Callable[[Path], None]
) -> tuple[Path, TextSettings | None]:
    files = list_files(folder, before_reading)
    chosen = choose_onnx(files, wanted, str(folder))
    return folder / chosen, ModelFolder(folder, files, chosen, before_reading).text_settings()


def _import(
    source: str | os.PathLike[str] | onnx.ModelProto | Graph,
    reference: bool,
    before_reading: Callable[[Path], None],
) -> Graph:
    if isinstance(source, Graph):
        return adopt_graph(source, reference=reference)
    if isinstance(source, onnx.ModelProto):
        return import_model(source, None, reference=reference)
    if not isinstance(source, str | os.PathLike):
        message = f"a model is a path, an onnx.ModelProto or a Graph, not {type(source).__name__}"
        raise GerundError(Code.INVALID_ARGUMENT, message)
    path = Path(source)
    before_reading(path)
    model = read_onnx(path)
    for location in external_locations(model):
        before_reading(path.parent / location)
        refuse_lfs_pointer(path.parent / location)
    return import_model(model, path.parent, reference=reference)


def _dump(folder: str | os.PathLike[str] | None, stem: str, graph: Graph) -> None:
    if folder is None:
        return
    path = Path(folder, f"{stem}.txt")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(format_graph(graph), encoding="utf-8")
    except OSError as error:
        raise file_error("write", path, error) from error
