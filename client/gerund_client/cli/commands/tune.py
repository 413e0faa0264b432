"""`gectl tune`."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import click

from gerund.compiler.importer import import_model
from gerund.errors import Code, GerundError
from gerund.format import is_gem
from gerund.format.validation import check_tensors_in_and_out
from gerund.graph import Array, Graph
from gerund.runtime.signature import InputCheck, input_specs
from gerund.tuning.editing import Source, unchanged
from gerund.tuning.search import TARGETS, Kept, Tuned, tune
from gerund_client.cli.app import App, can_redraw, command
from gerund_client.cli.debug.following import notice
from gerund_client.cli.inputs import InputSources
from gerund_client.cli.model_files import onnx_file_of
from gerund_client.cli.parameters import FILE, FiniteRange
from gerund_client.cli.text import bytes_text, counted

# Off a terminal, progress is a line this often.
_SECONDS_PER_LINE = 10


@command
@click.argument("model", type=FILE)
@click.option("--to", "target", type=click.Choice(TARGETS), required=True, help="The narrow type.")
@click.option(
    "--tolerance",
    type=FiniteRange(min=0, min_open=True),
    required=True,
    metavar="L2",
    help="The relative L2 error that an output may have.",
)
@click.option(
    "--inputs",
    "paths",
    type=FILE,
    multiple=True,
    required=True,
    metavar="FILE|DIR",
    help="One request from a .npz or .json file, or a recording's. Can be repeated.",
)
@click.option(
    "--margin",
    type=FiniteRange(0, 0.9),
    metavar="SHARE",
    help="The part of the tolerance to leave for inputs that are not given.  "
    "[default: 1/sqrt(requests), at most 0.5]",
)
@click.option("-o", "--output", type=FILE, required=True, metavar="OUT.onnx", help="The result.")
def main(
    app: App,
    model: Path,
    target: str,
    tolerance: float,
    paths: Sequence[Path],
    margin: float | None,
    output: Path,
) -> int:
    """Convert a float32 model to float16 or int8, but for the operators that would spoil it.

    MODEL is an ONNX file or a model's folder. The result is standard ONNX with the same inputs
    and outputs. If nothing can be converted within the tolerance, nothing is written and the
    status is 1.
    """
    file = onnx_file_of(model)
    _check_files(file, output)
    with _progress(app, f"Reading {file.name}") as doing:
        source = Source(file)
        graph = import_model(unchanged(source), None)
        check_tensors_in_and_out(graph)
        requests = [request for path in paths for request in _requests(path, graph)]
        tuned = tune(source, graph, target, requests, tolerance, margin, doing)
    size = _write(tuned.model.SerializeToString(), output) if tuned.model else None
    facts = ("error", "plain_error", "converted", "narrow_weights", "runs")
    app.data(
        {"met": size is not None, "output": size and output, "size": size}
        | {"requests": len(requests), "kept": list(map(asdict, tuned.kept))}
        | {name: getattr(tuned, name) for name in facts}
    )
    if size is None:
        app.say(
            f"The tolerance of {tolerance:g} cannot be met. The nearest is {_error(tuned.error)}, "
            f"with {counted(tuned.converted, 'operator')} in {target}; with all of them the error "
            f"is {_error(tuned.plain_error)}. Nothing was written."
        )
        return 1
    _report(app, tuned, target, len(requests))
    app.say(f"Wrote {output}, {bytes_text(size)}", bold=True)
    if model.is_dir():
        app.say(f"To serve it with its tokenizer, keep it in {model}, and load that with --onnx")
    return 0


def _check_files(file: Path, output: Path) -> None:
    """Before the search, which may take minutes."""
    if is_gem(file):
        raise click.UsageError(f"{file} is compiled; tune takes the ONNX file that it came from")
    if output.suffix == ".gem":
        raise click.UsageError(f"the result is ONNX, so -o cannot be {output}; compile it after")
    if output.is_dir() or not output.parent.is_dir():
        raise click.UsageError(f"-o needs a file in a folder that exists, not {output}")
    if output.exists() and file.exists() and output.samefile(file):
        raise click.UsageError(f"-o would overwrite the float32 model, {file}")


def _requests(path: Path, graph: Graph) -> Iterator[dict[str, Array]]:
    check = InputCheck(graph)
    sources = InputSources((), [path], False, {}, 0, "each --inputs must hold whole requests")
    try:
        for inputs in sources.read_all(input_specs(graph)):
            check.bind(inputs)
            yield inputs
    except GerundError as error:
        if str(path) in error.message.split():
            raise
        raise GerundError(Code.INVALID_ARGUMENT, f"{path}: {error}") from None


@contextmanager
def _progress(app: App, activity: str) -> Iterator[Callable[[str], None]]:
    shown = time.monotonic()

    def line(activity: str) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _SECONDS_PER_LINE:
            shown = time.monotonic()
            notice(app, activity)

    with app.working(activity) as doing:
        yield doing if can_redraw(sys.stderr) else line


def _write(content: bytes, output: Path) -> int:
    unfinished = output.with_name(f".{output.name}.part")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(output)
    finally:
        unfinished.unlink(missing_ok=True)
    return len(content)


def _report(app: App, tuned: Tuned, target: str, requests: int) -> None:
    if tuned.kept:
        app.table(
            ["KEPT IN FLOAT32", "TYPE", ">WEIGHTS", "WHY"],
            ([k.op_name, k.op_type, bytes_text(k.weight_bytes), _why(k)] for k in tuned.kept),
        )
        app.say()
    total = tuned.converted + len(tuned.kept)
    app.facts(
        {
            "Converted": f"{tuned.converted:,} of {counted(total, 'operator')} to {target}, with "
            f"{tuned.narrow_weights:.1%} of the weights",
            "Error": f"{_error(tuned.error)} at most, in {counted(requests, 'request')}",
            "With all converted": _error(tuned.plain_error) if tuned.kept else None,
        }
    )


def _why(kept: Kept) -> str:
    if kept.effect is None:
        return f"its values reach {kept.peak:.3g}, and float16 ends at 65504"
    return f"converting it alone makes the error {_error(kept.effect)}"


def _error(error: float) -> str:
    return f"{error:.3g}" if math.isfinite(error) else "infinite"
