"""Showing and saving what a run gave."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from gerund.graph.conversion import widened
from gerund.graph.dtypes import Array
from gerund_client.cli.app import App
from gerund_client.cli.parameters import FILE
from gerund_client.cli.tensor_files import write_npz
from gerund_client.cli.text import counted, duration_text, number_text, shape_text

_PREVIEW = 6

output_option = click.option(
    "-o", "--output", type=FILE, metavar="OUT.npz", help="Save the outputs under their names."
)
select_option = click.option(
    "--only", multiple=True, metavar="OUTPUT", help="Return only this output. Can be repeated."
)


def report_outputs(
    app: App, outputs: Mapping[str, Array], path: Path | None, seconds: float, **facts: object
) -> None:
    """Print a summary of each output. The values go to `path`, or else into the JSON."""
    if path:
        _save(path, outputs)
    summaries = {name: _summarise(array) for name, array in outputs.items()}
    if app.json and not path:
        for name, array in outputs.items():
            summaries[name]["data"] = widened(array)
    app.data({**facts, "seconds": seconds, "path": path, "outputs": summaries})
    app.table(
        ["OUTPUT", "TYPE", "SHAPE", ">MIN", ">MAX", ">MEAN", ">NAN", ">INF"],
        (
            [
                name,
                summary["dtype"],
                shape_text(summary["shape"]),
                *(number_text(summary[key]) for key in ("min", "max", "mean")),
                summary["nan_count"],
                summary["inf_count"],
            ]
            for name, summary in summaries.items()
        ),
    )
    if not path:
        app.say()
        app.facts({name: _preview(array) for name, array in outputs.items()})
    saved = f"; wrote {counted(len(outputs), 'output')} to {path}" if path else ""
    app.say(f"Ran in {duration_text(seconds)}{saved}")


def _save(path: Path, outputs: Mapping[str, Array]) -> None:
    if path.suffix != ".npy":
        write_npz(path, outputs)
    elif len(outputs) == 1:
        np.save(path, widened(*outputs.values()))
    else:
        names = ", ".join(map(repr, outputs))
        raise click.UsageError(f"a .npy file holds one of {names}: choose with --only, or use .npz")


def _summarise(array: Array) -> dict[str, Any]:
    values = np.abs(array) if array.dtype.kind == "c" else widened(array)
    finite = values[np.isfinite(values)]
    nan_count = int(np.isnan(values).sum())
    with np.errstate(over="ignore"):
        return {
            "dtype": array.dtype.name,
            "shape": array.shape,
            "min": finite.min().item() if finite.size else None,
            "max": finite.max().item() if finite.size else None,
            "mean": finite.mean(dtype=np.float64).item() if finite.size else None,
            "nan_count": nan_count,
            "inf_count": values.size - finite.size - nan_count,
        }


def _preview(array: Array) -> str:
    first = widened(array.flat[:_PREVIEW]).tolist()
    words = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in first]
    if array.size > _PREVIEW:
        words.append("...")
    return f"[{' '.join(words)}]"
