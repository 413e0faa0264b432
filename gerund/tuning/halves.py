"""Conversion to float16, with a Cast wherever it meets float32."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from gerund.compiler.onnx_file import subgraphs
from gerund.compiler.schemas import find_schema, standard_domain
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT16, FLOAT32
from gerund.tuning.editing import Rewrite, Source
from gerund.tuning.scheme import Candidate

_LARGEST = float(np.finfo(FLOAT16).max)
# They read no element, so either type will do.
_SHAPE_READERS = frozenset({"Shape", "Size"})
# An attribute or another operand decides their result's type.
_RETYPING = ("Cast", "BitCast", "Random", "EyeLike", "QuantizeLinear", "DequantizeLinear")
# A last bit in their operands can change their result by a whole step.
_STEPPING = frozenset({"Floor", "Ceil", "Round", "Range"})


class _Places(NamedTuple):
    inputs: list[int]
    outputs: list[int]


class Float16:
    # Half of the range is left for inputs that are wilder than the given ones.
    largest = _LARGEST / 2

    def __init__(self, source: Source, dtypes: Mapping[str, DType | None]) -> None:
        self._source, self._dtypes = source, dtypes
        self._places: dict[int, _Places] = {}
        exact = self._index_arithmetic()
        self.candidates: Sequence[Candidate] = [
            self._candidate(position, node, places)
            for position, node in enumerate(source.nodes)
            if position not in exact and (places := self._narrowable(node))
        ]

    def convert(self, chosen: Collection[Candidate]) -> onnx.ModelProto:
        source, rewrite = self._source, Rewrite(self._source)
        converted = {candidate.position for candidate in chosen}
        # The name of each tensor in either type. Where it can, its maker's result keeps its own.
        narrow: dict[str, str] = {}
        wide: dict[str, str] = {}

        def as_narrow(name: str) -> str:
            if name not in narrow and name in source.constants:
                narrow[name] = rewrite.constant(f"{name}_fp16", _narrowed(source.constants[name]))
            elif name not in narrow:
                narrow[name] = cast(name, f"{name}_fp16", onnx.TensorProto.FLOAT16)
            return narrow[name]

        def as_wide(name: str) -> str:
            if name not in wide and narrow.get(name) == name:
                wide[name] = cast(name, f"{name}_fp32", onnx.TensorProto.FLOAT)
            return wide.get(name, name)

        def cast(name: str, wanted: str, to: int) -> str:
            return rewrite.add("Cast", [name], rewrite.fresh_name(wanted), to=to)

        for position, node in enumerate(source.nodes):
            places = self._places[position] if position in converted else _Places([], [])
            inputs = list(node.input)
            if node.op_type not in _SHAPE_READERS:
                inputs = [
                    as_narrow(name) if index in places.inputs else as_wide(name)
                    for index, name in enumerate(inputs)
                ]
            copy = rewrite.keep(node)
            copy.input[:] = inputs
            for index in places.outputs:
                name = narrow[node.output[index]] = node.output[index]
                if name in source.exposed:
                    copy.output[index] = narrow[name] = rewrite.fresh_name(f"{name}_fp16")
                    rewrite.add("Cast", [narrow[name]], name, to=onnx.TensorProto.FLOAT)
        return rewrite.finish()

    def _index_arithmetic(self) -> set[int]:
        """The operators that lead from sizes and scalars to whole numbers, as for position buckets.

        Which way such a number falls depends on where a runtime rounds, which no trial can show.
        """
        source = self._source
        data = {name for name, array in source.constants.items() if array.size > 1}
        data.update(info.name for info in source.shell.graph.input)
        plain = []
        for position, node in enumerate(source.nodes):
            if not any(name in data and self._is_float32(name) for name in node.input):
                plain.append((position, node))
            else:
                data.update(node.output)
        found, feeding = set(), set[str]()
        for position, node in reversed(plain):
            steps = node.op_type in _STEPPING or not all(map(self._is_float32, node.output))
            if steps or not feeding.isdisjoint(node.output):
                found.add(position)
                feeding.update(filter(self._is_float32, node.input))
        return found

    def _is_float32(self, name: str) -> bool:
        return (dtype := self._dtypes.get(name)) is not None and dtype == FLOAT32

    def _narrowable(self, node: onnx.NodeProto) -> _Places | None:
        """Its float32 inputs that may be float16, and the outputs whose type follows theirs."""
        domain, op_type = standard_domain(node.domain), node.op_type
        if domain or subgraphs(node) or op_type in _SHAPE_READERS or op_type.startswith(_RETYPING):
            return None
        schema = find_schema(op_type, self._source.opset, "")
        dtypes = [self._dtypes.get(name) for name in (*node.input, *node.output)]
        # Sequences and optionals have a type inside them that a Cast does not reach.
        if schema is None or any(dtype is not None and dtype.hasobject for dtype in dtypes):
            return None
        takes_half = {
            constraint.type_param_str
            for constraint in schema.type_constraints
            if "tensor(float16)" in constraint.allowed_type_strs
        }

        def floats(
            names: Sequence[str], formal: Sequence[onnx.defs.OpSchema.FormalParameter]
        ) -> dict[int, str]:
            """By position, the type parameter of each. The last of `formal` may be variadic."""
            found = (i for i, name in enumerate(names) if self._is_float32(name))
            return {i: formal[min(i, len(formal) - 1)].type_str for i in found}

        inputs = {i: t for i, t in floats(node.input, schema.inputs).items() if t in takes_half}
        outputs = [
            i for i, t in floats(node.output, schema.outputs).items() if t in inputs.values()
        ]
        return _Places(list(inputs), outputs) if inputs else None

    def _candidate(self, position: int, node: onnx.NodeProto, places: _Places) -> Candidate:
        self._places[position] = places
        constants = self._source.constants
        names = dict.fromkeys(node.input[index] for index in places.inputs)
        return Candidate(
            position,
            node,
            {name: _rounded_constant if name in constants else _rounded for name in names},
            {node.output[index]: _rounded for index in places.outputs},
            sum(constants[n].nbytes for n in names if n in constants and constants[n].size > 1),
        )


def _narrowed(constant: Array) -> Array:
    """A mask's -3.4e38 stays finite, since the model may multiply it by zero."""
    clipped = np.where(np.isinf(constant), constant, np.clip(constant, -_LARGEST, _LARGEST))
    return clipped.astype(FLOAT16)


def _rounded_constant(constant: Array) -> Array:
    return _narrowed(constant).astype(FLOAT32)


def _rounded(array: Array) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(FLOAT16).astype(FLOAT32)
