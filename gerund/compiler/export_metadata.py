"""Reads the module and the source line that `torch.onnx.export` notes on each node."""

import re
from itertools import pairwise

import onnx

from gerund.graph.provenance import Provenance

_SCOPES, _STACK = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.stack_trace"
# Both go into every record of the node.
_LONGEST = 512


def read_provenance(node: onnx.NodeProto) -> Provenance | None:
    """None if the exporter noted neither."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    if _SCOPES not in notes and _STACK not in notes:
        return None
    # A Python list: each enclosing module's whole name, and last the node's own.
    modules = re.findall(r"'([^']*)'", str(notes.get(_SCOPES, "")))[:-1]
    module = modules[-1] if modules else ""
    return Provenance(module[:_LONGEST], _source_line(str(notes.get(_STACK, "")))[-_LONGEST:])


def _source_line(stack: str) -> str:
    """The innermost frame outside PyTorch, since every Linear ends at the same line of that."""
    frames = [
        (re.split(r"[/\\]", path), line)
        for path, line in re.findall(r'File "([^"\n]+)", line (\d+)', stack)
    ]
    authors = [(path, line) for path, line in frames if not _is_in_pytorch(path)] or frames
    return f"{authors[-1][0][-1]}:{authors[-1][1]}" if authors else ""


def _is_in_pytorch(path: list[str]) -> bool:
    # An environment is often called torch too, so only what follows the packages' folder counts.
    return any(a.endswith("-packages") and b == "torch" for a, b in pairwise(path))
