"""`gectl compile`."""

import time
from collections.abc import Sequence
from pathlib import Path

import click

from gerund_client.cli.app import App, command
from gerund_client.cli.parameters import FILE, Shapes, ShapesType, onnx_option, optimisation_option
from gerund_client.cli.sources import fetching_text
from gerund_client.cli.text import bytes_text, counted, duration_text
from gerund_client.sources import locate, stem_of


@command
@click.argument("model", type=FILE)
@click.option("-o", "--output", type=FILE, help="The file to write.  [default: ./MODEL.gem]")
@onnx_option
@optimisation_option
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    type=ShapesType(),
    help="Input shapes to plan at load. Repeat it for further sets.",
)
@click.option("--report", is_flag=True, help="Show what each pass did.")
@click.option(
    "--dump-passes", type=FILE, metavar="DIR", help="Write the graph after each pass into DIR."
)
@click.option(
    "--max-rewrites",
    type=click.IntRange(min=0),
    metavar="N",
    help="Stop after N rewrites, to bisect a wrong one.",
)
def main(
    app: App,
    model: Path,
    output: Path | None,
    onnx_file: str | None,
    optimisation: int,
    shapes: Sequence[Shapes],
    report: bool,
    dump_passes: Path | None,
    max_rewrites: int | None,
) -> None:
    """Compile MODEL to a .gem file, which loads on any device.

    MODEL is an ONNX file, a model's folder, or hf:OWNER/NAME.
    """
    output = output or Path(f"{stem_of(model)}.gem")
    if output.exists() and model.exists() and output.samefile(model):
        raise click.UsageError(f"the output would overwrite {model}; name another with -o")
    started = time.perf_counter()
    with app.working(f"Compiling {model.name}") as doing:
        from gerund.compiler import PassReport, compile_model
        from gerund.format import write_gem

        passes: list[PassReport] = []
        path, onnx_file = locate(
            model, onnx_file, lambda *sizes: doing(fetching_text(model, *sizes))
        )
        compiled = compile_model(
            path,
            onnx_file=onnx_file,
            optimisation=optimisation,
            shapes=shapes,
            max_rewrites=max_rewrites,
            dump_dir=dump_passes,
            progress=lambda stage: doing(f"Compiling {model.name}: {stage}"),
            on_pass=lambda done, _: passes.append(done),
        )
        doing(f"Writing {output}")
        checksum = write_gem(compiled, output)
    seconds, size = time.perf_counter() - started, output.stat().st_size

    app.data(
        {
            "path": output,
            "bytes": size,
            "checksum": checksum,
            "imported_operators": len(compiled.source),
            "operators": len(compiled.graph),
            "seconds": seconds,
            "passes": passes,
        }
    )
    if report:
        app.table(
            ["PASS", ">ROUND", ">REWRITES", ">BEFORE", ">AFTER", ">TIME"],
            (
                [
                    p.name,
                    p.round,
                    p.rewrites,
                    p.nodes_before,
                    p.nodes_after,
                    duration_text(p.seconds),
                ]
                for p in passes
            ),
        )
    app.say(
        f"Wrote {output} ({bytes_text(size)}) in {duration_text(seconds)}: "
        f"{counted(len(compiled.graph), 'operator')}, from {len(compiled.source):,}"
    )
