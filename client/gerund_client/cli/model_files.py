"""Loading a model file in this process, for the commands that need no daemon."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from gerund_client.cli.app import App

if TYPE_CHECKING:
    from gerund.format.model import CompiledModel


def holds_model(folder: Path) -> bool:
    """A dump may have been saved beside its model, and is then what the folder stands for."""
    from gerund.format.dump_folder import is_dump

    return not is_dump(folder) and any(folder.rglob("*.onnx"))


def onnx_file_of(path: Path) -> Path:
    """The file that a model's folder stands for. Any other path stands for itself."""
    if not path.is_dir():
        return path
    from gerund.compiler.folders.layout import choose_onnx, list_files

    files = list_files(path, lambda _: None)
    return path / choose_onnx(files, None, str(path), "by giving its path instead")


def read_model(app: App, path: Path, optimisation: int) -> CompiledModel:
    """A `.gem` as it is, or an ONNX file or a model's folder compiled."""
    with app.working(f"Reading {path.name}") as doing:
        from gerund.format import is_gem, read_gem

        if path.suffix == ".gem" or is_gem(path):
            return read_gem(path)
        from gerund.compiler import compile_model

        return compile_model(
            path,
            onnx_file=onnx_file_of(path).relative_to(path).as_posix() if path.is_dir() else None,
            optimisation=optimisation,
            progress=lambda stage: doing(f"Compiling {path.name}: {stage}"),
        )
