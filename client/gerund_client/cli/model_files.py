"""Loading a model file in this process, for the commands that need no daemon."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from gerund_client.cli.app import App

if TYPE_CHECKING:
    from gerund.format.model import CompiledModel


def read_model(app: App, path: Path, optimisation: int) -> CompiledModel:
    """A `.gem` as it is, or an ONNX file compiled."""
    with app.working(f"Reading {path.name}") as doing:
        from gerund.format import is_gem, read_gem

        if path.suffix == ".gem" or is_gem(path):
            return read_gem(path)
        from gerund.compiler import compile_model

        return compile_model(
            path,
            optimisation=optimisation,
            progress=lambda stage: doing(f"Compiling {path.name}: {stage}"),
        )
