"""Imputer. It stays one operator so that the guard can tell a missing feature from an overflow."""

from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.classical.answers import packed
from gerund.drivers.cpu.parts.emitter import check
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.lower.expression import Check, check_for
from gerund.ops.classical.attributes import DOMAIN
from gerund.ops.classical.features import imputation_of
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"Imputer"})


class ImputeArguments(Arguments):
    y: Memory
    x: Memory
    replaced: Memory
    # One for each feature.
    fillers: Memory
    rows: Integer
    features: Integer
    per_tile: Integer


@dataclass(frozen=True)
class Impute:
    dtype: DType
    replaces_nan: bool
    stored: Check

    def emit(self, k: TileCode, a: ImputeArguments) -> None:
        replaced = a.replaced.of(self.dtype)[0]
        for row in k.range(*k.part(a.rows, a.per_tile)):
            for at, lanes in k.vectors(0, a.features):
                x = a.x.of(self.dtype).load(row * a.features + at, lanes)
                is_missing = x.is_nan() if self.replaces_nan else x == replaced
                y = select(is_missing, a.fillers.of(self.dtype).load(at, lanes), x)
                a.y.of(self.dtype).store(row * a.features + at, y, lanes)
                check(k, y, self.stored, lanes)


class Imputer:
    name = "imputer"

    def __init__(self, node: Node, context: Context) -> None:
        replaced, fillers = imputation_of(node)
        spec = Impute(dtype_of(node), bool(np.isnan(replaced)), check_for(node.output))
        self._context, self._function = context, context.compile(spec)
        self._replaced, self._fillers = context.scalar(replaced), packed(context, fillers)
        self._features = len(fillers)

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        shape = inputs[0] or ()
        if len(shape) != 2 or self._features not in (1, shape[1]):
            return None
        rows = shape[0] * shape[1] // self._features
        tiles, per_tile = self._context.split(rows, self._features)
        arguments = ImputeArguments(
            y=Ref.output(),
            x=Ref.input(0),
            replaced=self._replaced,
            fillers=self._fillers,
            rows=rows,
            features=self._features,
            per_tile=per_tile,
        )
        return CpuLaunch([self._function.phase(tiles, arguments)])


def supports(node: Node) -> bool:
    return node.domain == DOMAIN and node.op_type in OP_TYPES and node.input(0).rank == 2


def prepare(node: Node, context: Context) -> Imputer:
    return Imputer(node, context)
