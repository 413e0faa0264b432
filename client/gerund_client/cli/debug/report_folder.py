"""An overflow report as files."""

from pathlib import Path

import numpy as np

from gerund.format.dump_folder import file_name_part
from gerund.graph.conversion import widened
from gerund.wire.reports import OverflowReport
from gerund_client.cli.tensor_files import write_npz
from gerund_client.cli.text import to_json


def write_report(report: OverflowReport, out: Path) -> Path | None:
    """Make the report a folder in `out`. Returns the file of its inputs, if they were kept."""
    record = report.record
    folder = out / f"{file_name_part(report.id)}.{file_name_part(record.op_name)}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.json").write_text(to_json(report.to_data()) + "\n")
    if "request" not in report.parts:
        return None
    tensors = [
        *(("operand", operand) for operand in record.inputs),
        ("result", record),
        *(("variable", variable) for variable in report.variables.values()),
    ]
    for number, (role, tensor) in enumerate(tensors):
        if tensor.array is not None:
            name = f"{number}.{role}.{file_name_part(tensor.tensor_name)}.npy"
            np.save(folder / name, widened(tensor.array), allow_pickle=False)
    inputs = {name: r.array for name, r in report.inputs.items() if r.array is not None}
    write_npz(folder / "inputs.npz", inputs)
    return folder / "inputs.npz"
