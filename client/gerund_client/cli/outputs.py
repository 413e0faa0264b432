"""Showing and saving what a run gave."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from gerund.format.tensor_file import save_tensor, suffix_for
from gerund.graph.conversion import widened
from gerund.graph.dtypes import STRING, Array, dtype_name
from gerund_client.cli.app import App
from gerund_client.cli.parameters import FILE
from gerund_client.cli.tensor_files import write_npz
from gerund_client.cli.text import counted, duration_text, number_text, shape_text, to_json

_PREVIEW = 6
_LONGEST_SHOWN = 60

output_option = click.option(
    "-o", "--output", type=FILE, metavar="FILE", help="Save the outputs as .npz, .npy or .json."
)
select_option = click.option(
    "--only", multiple=True, metavar="OUTPUT", help="Return only this output. Can be repeated."
)


def report_outputs(
    app: App, outputs: Mapping[str, Array], path: Path | None, seconds: float, **facts: object
) -> None:
    """Print a summary of each output. The values go to `path`, or else into the JSON."""
    if path:
        save_outputs(path, outputs)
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


def save_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    if path.suffix.lower() == ".json":
        path.write_text(to_json({name: widened(array) for name, array in outputs.items()}) + "\n")
    elif path.suffix != ".npy":
        write_npz(path, outputs)
    elif len(outputs) != 1:
        names = ", ".join(map(repr, outputs))
        raise click.UsageError(f"a .npy file holds one of {names}: choose with --only, or use .npz")
    elif suffix_for(*outputs.values()) != ".npy":
        problem = "strings that end in NUL or differ so much in length"
        raise click.UsageError(f"a .npy file cannot hold {problem}: use .json")
    else:
        save_tensor(path.parent, path.stem, *outputs.values())


def _summarise(array: Array) -> dict[str, Any]:
    numbers = np.empty(0) if array.dtype == STRING else array
    values = np.abs(numbers) if numbers.dtype.kind == "c" else widened(numbers)
    finite = values[np.isfinite(values)]
    nan_count = int(np.isnan(values).sum())
    with np.errstate(over="ignore"):
        return {
            "dtype": dtype_name(array.dtype),
            "shape": array.shape,
            "min": finite.min().item() if finite.size else None,
            "max": finite.max().item() if finite.size else None,
            "mean": finite.mean(dtype=np.float64).item() if finite.size else None,
            "nan_count": nan_count,
            "inf_count": values.size - finite.size - nan_count,
        }


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def _preview(array: Array) -> str:
    first = widened(array.flat[:_PREVIEW]).tolist()
    words = [f"{value:.4g}" if isinstance(value, float) else _shown(value) for value in first]
    if array.size > _PREVIEW:
        words.append("...")
    return f"[{' '.join(words)}]"
