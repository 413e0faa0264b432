"""The inputs, outputs and attributes that each operator takes, known without importing `onnx`."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import groupby
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import DType, Graph, Value
from gerund.graph.dtypes import ONNX_TYPES, dtype_name


class Formal(NamedTuple):
    name: str
    # Inputs of one group have one element type.
    group: str = ""
    optional: bool = False
    # The ONNX numbers of its types, for an index or a condition; otherwise empty.
    dtypes: Sequence[int] = ()


class Signature(NamedTuple):
    since: int
    operator: tuple[str, str]
    input_counts: tuple[int, int]
    output_counts: tuple[int, int]
    inputs: Sequence[Formal]
    attributes: Mapping[str, str]
    required: Sequence[str]

    def misfit(
        self, inputs: Sequence[Value | None], output_count: int, kinds: Mapping[str, str]
    ) -> str | None:
        """What is wrong with such a node, leaving element types aside."""
        for role, count, (least, most) in (
            ("input", len(inputs), self.input_counts),
            ("output", output_count, self.output_counts),
        ):
            if not least <= count <= most:
                bound = f"at least {least}" if count < least else f"at most {most}"
                return f"has {count} {role}{'s' * (count != 1)}, but takes {bound}"
        for index, value in enumerate(inputs):
            # Resize 11 requires `roi` and `scales`, but exporters leave out the unused one.
            excused = self._formal(index).optional or (self.operator[1] == "Resize" and index)
            if value is None and not excused:
                return f"lacks its input {self._formal(index).name}"
        for name in self.required:
            if name not in kinds:
                return f"lacks its attribute {name}"
        for name, kind in kinds.items():
            wanted = self.attributes.get(name, kind)
            fits = wanted in (kind, kind.replace("int", "float"))
            # The importer keeps the long lists of ai.onnx.ml as tensors.
            is_packed = kind == "tensor" and self.operator[0] == "ai.onnx.ml"
            if not fits and not ((kind == "empty list" or is_packed) and wanted.endswith("s")):
                return f"needs its attribute {name} to be {wanted}, not {kind}"
        return None

    def type_misfit(self, inputs: Sequence[Value | None]) -> str | None:
        groups: dict[str, DType] = {}
        for index, value in enumerate(inputs):
            if value is None or value.dtype is None:
                continue
            formal = self._formal(index)
            if formal.group and groups.setdefault(formal.group, value.dtype) != value.dtype:
                first = dtype_name(groups[formal.group])
                return f"mixes {first} and {dtype_name(value.dtype)} inputs"
            allowed = [ONNX_TYPES[number] for number in formal.dtypes]
            if allowed and value.dtype not in allowed:
                wanted, given = " or ".join(map(str, allowed)), dtype_name(value.dtype)
                return f"needs its input {formal.name} to be {wanted}, not {given}"
        return None

    def _formal(self, index: int) -> Formal:
        return self.inputs[min(index, len(self.inputs) - 1)]


def _load_onnx() -> list[Signature]:
    rows = json.loads((files("gerund.format.generated") / "signatures.json").read_bytes())
    for row in rows:
        row.update(operator=tuple(row["operator"]), inputs=[Formal(**f) for f in row["inputs"]])
    return [Signature(**row) for row in rows]


def _own(
    op_type: str,
    inputs: list[Formal],
    attributes: dict[str, str],
    *,
    domain: str = "",
    outputs: tuple[int, int] = (1, 1),
    required: Sequence[str] = (),
) -> Signature:
    least = max((place for place, formal in enumerate(inputs, 1) if not formal.optional), default=0)
    counts = (least, len(inputs))
    return Signature(1, (domain, op_type), counts, outputs, inputs, attributes, required)


_COLLECTIVE_ATTRIBUTES = MappingProxyType(
    dict.fromkeys(("axis", "root", "source", "destination", "rank_count", "element_type"), "int")
    | {"secondary_streams": "int", "reduction": "string", "private_def": "tensor"}
)

# The operators that the `onnx` package has no schema for.
_OWN = (
    _own(
        "Variable",
        [],
        {"variable": "string", "initial": "tensor"},
        required=["variable", "initial"],
    ),
    _own("Assign", [Formal("variable", "T"), Formal("value", "T")], {}),
    _own(
        "AllGather", [Formal("input"), Formal("parts", optional=True)], dict(_COLLECTIVE_ATTRIBUTES)
    ),
    *(
        _own(name, [Formal("input")], dict(_COLLECTIVE_ATTRIBUTES))
        for name in ("AllReduce", "Broadcast", "ReduceScatter", "Reduce", "Send", "Receive")
    ),
    _own(
        "MatMulNBits",
        [Formal(name) for name in ("A", "B", "scales")]
        + [Formal(name, optional=True) for name in ("zero_points", "g_idx", "bias")],
        dict.fromkeys(("K", "N", "bits", "block_size", "accuracy_level"), "int"),
        domain="com.microsoft",
        required=["K", "N", "block_size"],
    ),
    _own(
        "GatherBlockQuantized",
        [Formal("data"), Formal("indices"), Formal("scales"), Formal("zero_points", optional=True)],
        dict.fromkeys(("bits", "block_size", "gather_axis", "quantize_axis"), "int"),
        domain="com.microsoft",
    ),
    _own(
        "Tokenizer",
        [Formal("X")],
        {"mark": "int", "mincharnum": "int", "separators": "strings"}
        | {"pad_value": "string", "tokenexp": "string"},
        domain="com.microsoft",
        required=["mark", "mincharnum", "pad_value"],
    ),
    _own(
        "GroupQueryAttention",
        [
            Formal("query"),
            *(Formal(name, optional=True) for name in ("key", "value", "past_key", "past_value")),
            Formal("seqlens_k"),
            Formal("total_sequence_length"),
            *[Formal("option", optional=True)] * 10,
        ],
        dict.fromkeys(("num_heads", "kv_num_heads", "local_window_size", "causal"), "int")
        | dict.fromkeys(("do_rotary", "rotary_interleaved", "smooth_softmax", "qk_output"), "int")
        | {"scale": "float", "softcap": "float"},
        domain="com.microsoft",
        outputs=(1, 4),
        required=["num_heads", "kv_num_heads"],
    ),
    _own("MurmurHash3", [Formal("X")], {"positive": "int", "seed": "int"}, domain="com.microsoft"),
    _own("ExpandDims", [Formal("input"), Formal("axis", optional=True)], {"axis": "int"}),
    *(
        _own(name, [Formal("input")], {})
        for name in ("Snapshot", "StopGradient", "PreventGradient")
    ),
)


_SIGNATURES = MappingProxyType(
    {key: tuple(rows) for key, rows in groupby([*_load_onnx(), *_OWN], lambda row: row.operator)}
)


def find_signature(op_type: str, domain: str, opset: int) -> Signature | None:
    """Some exporters use an operator before the opset that has it; those get its newest form."""
    versions = _SIGNATURES.get((domain, op_type))
    if versions is None:
        return None
    return next((version for version in reversed(versions) if version.since <= opset), versions[-1])


def attribute_kind(setting: Any) -> str:
    """ONNX's name for the kind of an attribute's value."""
    if isinstance(setting, list):
        kinds = set(map(attribute_kind, setting))
        if kinds == {"int", "float"}:
            return "floats"
        return f"{kinds.pop()}s" if len(kinds) == 1 else "mixed list" if kinds else "empty list"
    for kind, type_ in (
        ("int", int),
        ("float", float),
        ("string", str),
        ("tensor", np.ndarray),
        ("graph", Graph),
    ):
        if isinstance(setting, type_):
            return kind
    raise GerundError(Code.INVALID_MODEL, f"an attribute cannot be a {type(setting).__name__}")
