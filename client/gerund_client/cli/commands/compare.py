"""`gectl compare`."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import click

from gerund.format.recording import Recording, is_recording
from gerund.graph import Array
from gerund_client.cli.app import App, command
from gerund_client.cli.debug.comparing import Comparison, compare
from gerund_client.cli.debug.html_report import render
from gerund_client.cli.debug.report_folder import read_start
from gerund_client.cli.debug.sides import (
    ONNX_RUNTIME,
    Activations,
    Engine,
    OnnxRuntime,
    Saved,
    Side,
)
from gerund_client.cli.inputs import InputSources, input_options
from gerund_client.cli.model_files import holds_model
from gerund_client.cli.parameters import FILE, FiniteRange, device_option, optimisation_option
from gerund_client.cli.text import counted, number_text

_DEVICES = re.compile(r"(cpu|emulator|cuda)(:\d+)?(,.+)?")
_HEADERS = (
    "", "TENSOR", "OPERATOR", "SHAPE", ">COSINE", ">RELATIVE L2", ">OWN", ">INHERITED",
    ">LARGEST ERROR", "",
)  # fmt: skip
# The rows shown on each side of the first divergence.
_AROUND = 5
_MOST_MAKERS = 5


class _Case(NamedTuple):
    """One request to compare. `label` tells it from the others, if there are any."""

    label: str
    ours: Side
    theirs: Side
    inputs: Mapping[str, Array]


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
@click.option(
    "--step",
    type=click.IntRange(min=0),
    help="Of a saved dump.  [default: its first, or with --check all]",
)
@click.option(
    "--tolerance",
    type=FiniteRange(min=0, min_open=True),
    default=0.01,
    show_default=True,
    metavar="L2",
    help="The relative L2 error above which a tensor diverges.",
)
@click.option("--mask", metavar="INPUT", help="Leave out the positions where this input is 0.")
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
    mask: str | None,
    everything: bool,
    html: Path | None,
    check: bool,
) -> int:
    """Run one input on two sides, and name the operator at which they part.

    FILE is a model's file or folder, or a folder from `gectl dump --out`. REFERENCE is another of
    those, an .npz of PyTorch's activations by module, a device to run FILE on, or "onnxruntime".
    It defaults to ONNX Runtime if that can run FILE, and otherwise to the emulator. Tensors are
    matched by name.
    """
    with ExitStack() as stack:

        def side(path: Path, device: str, level: int) -> Side:
            if is_recording(path):
                raise click.UsageError(f"{path} is a recording, which goes after --inputs")
            if path.is_dir() and not holds_model(path):
                return Saved(path, step)
            return stack.enter_context(Engine(app, path, device, level))

        if reference is None and (reference_device or unfused):
            reference = reference_device or device
        elif reference is None:
            reference = "emulator" if OnnxRuntime.obstacle(file) else ONNX_RUNTIME
        ours, level = side(file, device, optimisation), 0 if unfused else optimisation
        theirs: Side
        if reference == ONNX_RUNTIME:
            theirs = OnnxRuntime(file)
        elif not (_DEVICES.fullmatch(reference) or reference.lower().endswith(".npz")):
            theirs = side(Path(reference), reference_device or device, level)
        elif isinstance(ours, Saved):
            raise click.UsageError("a saved dump needs a model or another dump as its REFERENCE")
        elif reference.lower().endswith(".npz"):
            theirs = Activations(Path(reference))
        else:
            theirs = side(file, reference, level)

        start, compared = read_start(sources), []
        activity = f"Comparing {ours.title} with {theirs.title}"
        for case in _cases(app, sources, ours, theirs, every_step=check and step is None):
            with app.working(f"{activity} {case.label}"):
                comparison = compare(case.ours, case.theirs, case.inputs, start, tolerance, mask)
            compared.append((case.label, comparison))
            if comparison.first:
                break
    label, comparison = max(compared, key=lambda c: (bool(c[1].first), c[1].worst.relative_l2))
    if html:
        html.write_text(render(comparison), encoding="utf-8")
    app.data(
        asdict(comparison)
        | {"first": comparison.first, "html": html, "request": label, "compared": len(compared)}
    )
    _report(app, comparison, label, everything)
    recorded = sum(len(Recording(path)) for path in sources.bundles if path.is_dir())
    if recorded > 1 and not check:
        app.say(f"That is the first of {recorded:,} recorded requests; --check compares them all")
    elif len(compared) > 1 and not comparison.first:
        app.say(f"That is the worst of {counted(len(compared), 'request')}")
    if html:
        app.say(f"Wrote {html}")
    return int(check and comparison.first is not None)


def _cases(
    app: App, sources: InputSources, ours: Side, theirs: Side, *, every_step: bool
) -> Iterator[_Case]:
    if any(path.is_dir() for path in sources.bundles):
        if not (isinstance(ours, Engine) and isinstance(theirs, Engine | OnnxRuntime)):
            raise click.UsageError("a recording's requests need two sides that can run them")
        requests = islice(sources.read_all(ours.specs), None if every_step else 1)
        for number, inputs in enumerate(requests):
            yield _Case(f"request {number}", ours, theirs, inputs)
        return
    dumps = [side for side in (ours, theirs) if isinstance(side, Saved)]
    steps = sorted({n for dump in dumps for n in dump.steps()}) if every_step else []
    if len(dumps) == 1 and sources.given and len(steps) > 1:
        app.warn(f"the inputs that were given are compared with step {steps[0]} alone")
        steps = []
    if len(dumps) == 2 and dumps[0].steps() != dumps[1].steps() and len(steps) > 1:
        # Two dumps of the same requests may have begun counting at different times.
        pairs = list(zip(dumps[0].steps(), dumps[1].steps(), strict=False))
        app.warn(f"the dumps hold different steps; the first {len(pairs)} of each are compared")
    else:
        pairs = [(step, step) for step in steps]
    if len(steps) < 2:
        yield _Case("", ours, theirs, _read_inputs(sources, ours, theirs))
        return
    for pair in pairs:
        at = zip((ours, theirs), pair, strict=True)
        one, other = (replace(s, step=n) if isinstance(s, Saved) else s for s, n in at)
        yield _Case(f"step {pair[0]}", one, other, _read_inputs(sources, one, other))


def _read_inputs(sources: InputSources, *sides: Side) -> Mapping[str, Array]:
    engine = next((side for side in sides if isinstance(side, Engine)), None)
    for side in sides if engine is None or not sources.given else ():
        if isinstance(side, Saved) and (inputs := side.inputs()):
            return inputs
        if isinstance(side, Activations) and engine and (inputs := side.inputs(engine.specs)):
            return inputs
    return sources.read(engine.specs) if engine else {}


def _report(app: App, comparison: Comparison, label: str, everything: bool) -> None:
    first, tensors = comparison.first, comparison.tensors
    app.say(f"{comparison.title} against {comparison.reference}{f', {label}' * bool(label)}")
    centre = tensors.index(first or comparison.worst)
    shown = tensors if everything else tensors[max(0, centre - _AROUND) : centre + _AROUND + 1]
    app.table(
        _HEADERS, ([">" if t is first else "!" * t.diverges, *t.cells(), t.remark] for t in shown)
    )
    app.say(comparison.extent + "; --all lists them" * (len(shown) < len(tensors)))
    if lost := comparison.unmatched_modules:
        names = ", ".join(map(repr, lost[:3])) + ", ..." * (len(lost) > 3)
        app.say(
            f"No tensor of the same shape was found for {counted(len(lost), 'module')}: {names}"
        )
    if first and sum(tensor.is_origin for tensor in tensors) != 1 and comparison.makers:
        app.say()
        app.table(
            (">EFFECT", ">OWN", "OPERATOR", "MODULE", "SOURCE"),
            (
                [*map(number_text, (t.effect, t.own_error)), t.op_name, t.module, t.source]
                for t in comparison.makers[:_MOST_MAKERS]
            ),
        )
    app.say(comparison.verdict, bold=True)
    if comparison.note:
        app.say(comparison.note)
