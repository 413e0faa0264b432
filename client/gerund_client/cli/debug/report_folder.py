"""An overflow report as files, and what it takes to replay them."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import click
from click.core import ParameterSource

from gerund.errors import Code, GerundError
from gerund.format.dump_folder import file_name_part
from gerund.format.tensor_file import save_tensor
from gerund.graph import Array
from gerund.wire.reports import OverflowReport
from gerund_client.cli.inputs import InputSources
from gerund_client.cli.tensor_files import as_input, read_tensors, write_npz
from gerund_client.cli.text import to_json

_REPORT, _INPUTS, _VARIABLES = "report.json", "inputs.npz", "variables.npz"


def inputs_file(report: OverflowReport, out: Path) -> Path:
    """Where `write_report` puts the request."""
    return out / f"{file_name_part(report.id)}.{file_name_part(report.record.op_name)}" / _INPUTS


def replay_command(report: OverflowReport, inputs: Path) -> str:
    level = " -O0" * (not report.optimisation)
    device = f" --device {report.device}" * (report.device != "cpu")
    return f"gectl run MODEL{level}{device} --inputs {shlex.quote(str(inputs))}"


def write_report(report: OverflowReport, out: Path) -> Path | None:
    """Make the report a folder in `out`. Returns the file of its inputs, if they were kept."""
    record, folder = report.record, inputs_file(report, out).parent
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _REPORT).write_text(to_json(report.to_data()) + "\n")
    if "request" not in report.parts:
        return None
    tensors = [*(("operand", operand) for operand in record.inputs), ("result", record)]
    for number, (role, tensor) in enumerate(tensors):
        if tensor.array is not None:
            stem = f"{number}.{role}.{file_name_part(tensor.tensor_name)}"
            save_tensor(folder, stem, tensor.array)
    for name, records in ((_INPUTS, report.inputs), (_VARIABLES, report.variables)):
        if records or name == _INPUTS:
            write_npz(
                folder / name, {n: r.array for n, r in records.items() if r.array is not None}
            )
    return folder / _INPUTS


class Start(NamedTuple):
    """What decides a run, besides its inputs."""

    seed: int
    saved: Mapping[str, Array]

    def variables(self, initial: Mapping[str, Array]) -> dict[str, Array]:
        """A model's variables, with the saved values in place of the initial ones."""
        arrays = {n: as_input(n, self.saved.get(n, a), a.dtype) for n, a in initial.items()}
        for name, array in arrays.items():
            if array.shape != initial[name].shape:
                raise GerundError(
                    Code.INVALID_ARGUMENT,
                    f"the report's variable {name!r} has the shape {list(array.shape)}, "
                    f"but the model's has {list(initial[name].shape)}",
                )
        return {name: array.copy() for name, array in arrays.items()}


def read_start(sources: InputSources) -> Start:
    """That of the report in whose folder the inputs lie, if any. `--seed` overrides its seed."""
    folders = (path.parent for path in sources.bundles if path.name == _INPUTS)
    folder = next((folder for folder in folders if (folder / _REPORT).is_file()), None)
    if folder is None:
        return Start(sources.seed, {})
    try:
        report = json.loads((folder / _REPORT).read_bytes())
    except (ValueError, RecursionError):
        report = None
    # Another program's file may have that name.
    if not (
        isinstance(report, dict) and "checksum" in report and isinstance(report.get("seed"), int)
    ):
        return Start(sources.seed, {})
    origin = click.get_current_context().get_parameter_source("seed")
    seed = report["seed"] if origin is ParameterSource.DEFAULT else sources.seed
    return Start(seed, read_tensors(folder / _VARIABLES) if report.get("variables") else {})
