"""`gectl inspect`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from gerund.errors import GerundError
from gerund.wire.models import check_name
from gerund_client.cli.app import App, command
from gerund_client.cli.description import (
    show_classes,
    show_nodes,
    show_operators,
    show_plan,
    show_signature,
)
from gerund_client.cli.model_files import read_model
from gerund_client.cli.parameters import (
    Shapes,
    ShapesType,
    complete_model_or_file,
    cut_option,
    device_option,
    merged,
    optimisation_option,
)
from gerund_client.cli.text import bytes_text


@command
@click.argument("model", metavar="FILE|NAME", shell_complete=complete_model_or_file)
@click.option("--nodes", is_flag=True, help="List every node after fusion, with its kernel.")
@click.option("--plan", is_flag=True, help="Show streams, events, tasks and memory.")
@click.option("--shape", "shapes", multiple=True, type=ShapesType(), help="Shapes for --plan.")
@device_option
@cut_option
@optimisation_option
def main(
    app: App,
    model: str,
    nodes: bool,
    plan: bool,
    shapes: Sequence[Shapes],
    device: str,
    cut: str | None,
    optimisation: int,
) -> None:
    """Show the inputs and outputs of a model FILE or loaded model NAME, and how it runs.

    An operator runs as a native kernel, in numpy, in ONNX's reference code, as a view of
    another tensor, or while planning. --device, --cut and -O apply to files.
    """
    if shapes and not plan:
        raise click.UsageError("--shape needs --plan")
    if _is_file(model):
        found = _inspect_file(app, Path(model), device, cut, optimisation, plan, merged(shapes))
    else:
        with app.connect() as client, app.working(f"Asking about {model}"):
            found = client.inspect(model, plan=plan, shapes=merged(shapes) or None)
    app.data(found)

    about, runtime = found["model"], found["runtime"]
    options = about.get("options", {})
    app.facts(
        {
            "Model": f"{about['name']} ({bytes_text(about['size'])})",
            "Checksum": about["checksum"] or None,
            "Device": runtime["device"],
            "Cut": runtime.get("cut"),
            "Threads": runtime["threads"],
            "Guard": "on" if runtime["guard"] else "off",
            "Precision": "bf16" if runtime.get("precision") == "bf16" else None,
            "Fallback": _fallback_text(runtime.get("fallback")),
            "Batching": f"up to {rows} rows" if (rows := options.get("max_batch", 1)) > 1 else None,
        }
    )
    app.say()
    show_signature(app, about["inputs"], about["outputs"])
    show_classes(app, runtime.get("classes", {}))
    app.say()
    (show_nodes if nodes else show_operators)(app, runtime["kernels"])
    if plan:
        show_plan(app, found["plan"])


def _fallback_text(allowed: dict[str, list[str]] | None) -> str | None:
    kinds = {"sizes": "differ in", "weights": "supply"}
    ways = [f"{kinds[kind]} {', '.join(names)}" for kind, names in (allowed or {}).items() if names]
    return f"for requests that {' or '.join(ways)}" if ways else None


def _is_file(model: str) -> bool:
    path = Path(model)
    try:
        check_name(model)
    except GerundError:
        return True
    return path.is_file() or path.suffix in (".onnx", ".gem")


def _inspect_file(
    app: App,
    path: Path,
    device: str,
    cut: str | None,
    optimisation: int,
    plan: bool,
    shapes: Shapes,
) -> dict[str, Any]:
    compiled = read_model(app, path, optimisation)
    with app.working(f"Loading {path.name} on {device}"):
        from gerund.runtime.api import LoadOptions
        from gerund.runtime.loading import load_model

        with load_model(compiled, LoadOptions(device=device, cut=cut)) as model:
            about = {
                "name": str(path),
                "size": path.stat().st_size,
                "checksum": compiled.checksum,
                "inputs": list(map(asdict, model.inputs)),
                "outputs": list(map(asdict, model.outputs)),
            }
            planned = {"plan": model.describe_plan(shapes)} if plan else {}
            return {"model": about, "runtime": model.describe(), **planned}
