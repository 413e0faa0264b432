"""`gectl compare`."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import click

from gerund.graph import Array
from gerund_client.cli.app import App, command
from gerund_client.cli.debug.differences import Comparison, differences
from gerund_client.cli.debug.html_report import render
from gerund_client.cli.debug.report_folder import read_start
from gerund_client.cli.debug.sides import ONNX_RUNTIME, Engine, OnnxRuntime, Saved, Side
from gerund_client.cli.inputs import InputSources, input_options
from gerund_client.cli.parameters import FILE, FiniteRange, device_option, optimisation_option

_DEVICES = re.compile(r"(cpu|emulator|cuda)(:\d+)?(,.+)?")
_HEADERS = ("", "TENSOR", "OPERATOR", "SHAPE", ">COSINE", ">RELATIVE L2", ">LARGEST ERROR", "")
# The rows shown on each side of the first divergence.
_AROUND = 5


@command
@click.argument("file", type=FILE)
@click.argument("reference", type=click.Path(readable=False), required=False)
@input_options
@device_option
@optimisation_option
@click.option(
    "--reference-device", metavar="DEVICE", help="For a second model.  [default: --device]"
)
@click.option("--reference-O0", "unfused", is_flag=True, help="Compile the reference with -O0.")
@click.option("--step", type=click.IntRange(min=0), help="Of a saved dump.  [default: its first]")
@click.option(
    "--tolerance",
    type=FiniteRange(min=0, min_open=True),
    default=0.01,
    show_default=True,
    metavar="L2",
    help="The relative L2 error above which a tensor diverges.",
)
@click.option("--all", "everything", is_flag=True, help="List every tensor.")
@click.option("--html", type=FILE, metavar="REPORT.html", help="Write a report with a plot.")
@click.option("--check", is_flag=True, help="Exit with status 1 if a tensor diverges.")
def main(
    app: App,
    file: Path,
    reference: str | None,
    sources: InputSources,
    device: str,
    optimisation: int,
    reference_device: str | None,
    unfused: bool,
    step: int | None,
    tolerance: float,
    everything: bool,
    html: Path | None,
    check: bool,
) -> int:
    """Run one input on two sides, and name the first operator whose output differs.

    FILE is a model, or a folder from `gectl dump --out`. REFERENCE is another of those, a device
    to run FILE on, or "onnxruntime". It defaults to ONNX Runtime if that can run FILE, and
    otherwise to the emulator. Tensors are matched by name.
    """
    ours: Side = Saved(file, step) if file.is_dir() else Engine(app, file, device, optimisation)
    if reference is None and (reference_device or unfused):
        reference = reference_device or device
    elif reference is None:
        reference = "emulator" if OnnxRuntime.obstacle(file) else ONNX_RUNTIME
    level = 0 if unfused else optimisation
    theirs: Side
    if reference == ONNX_RUNTIME:
        theirs = OnnxRuntime(file)
    elif _DEVICES.fullmatch(reference):
        if file.is_dir():
            raise click.UsageError("a saved dump needs a model or another dump as its REFERENCE")
        theirs = Engine(app, file, reference, level)
    elif Path(reference).is_dir():
        theirs = Saved(Path(reference), step)
    else:
        theirs = Engine(app, Path(reference), reference_device or device, level)

    inputs, start = _read_inputs(sources, ours, theirs), read_start(sources)
    titles = ours.title, theirs.title
    with app.working("Comparing {} with {}".format(*titles)):
        records = (side.records(inputs, start) for side in (ours, theirs))
        comparison = Comparison(
            *titles, tolerance, *differences(next(records), next(records), tolerance)
        )
    if html:
        html.write_text(render(comparison), encoding="utf-8")
    _report(app, comparison, everything, html)
    return int(check and comparison.first is not None)


def _read_inputs(sources: InputSources, *sides: Side) -> Mapping[str, Array]:
    engine = next((side for side in sides if isinstance(side, Engine)), None)
    if engine is None:
        return {}
    saved = next((side for side in sides if isinstance(side, Saved)), None)
    if saved and not sources.given and (inputs := saved.inputs()):
        return inputs
    return sources.read(engine.specs)


def _report(app: App, comparison: Comparison, everything: bool, html: Path | None) -> None:
    first, tensors = comparison.first, comparison.tensors
    app.data(asdict(comparison) | {"first": first, "html": html})
    app.say(f"{comparison.title} against {comparison.reference}")
    centre = tensors.index(first or comparison.worst)
    shown = tensors if everything else tensors[max(0, centre - _AROUND) : centre + _AROUND + 1]
    app.table(
        _HEADERS, ([">" if t is first else "!" * t.diverges, *t.cells(), t.problem] for t in shown)
    )
    app.say(comparison.extent + "; --all lists them" * (len(shown) < len(tensors)))
    app.say(comparison.verdict, bold=True)
    if html:
        app.say(f"Wrote {html}")
