"""The form that every operator has."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from gerund.graph import Array, Dim, DType, Node, NotStatic, Shape, Symbol, Value


class Operand(NamedTuple):
    """What a shape rule sees of an input.

    At plan time every size is an integer and each input in `Operator.needs` has its `value`.
    Those integers may be traced, and such a value is then an object array of them.
    Before planning, sizes may be symbols, and a value may be missing or an object array of `Dim`.
    """

    shape: Shape
    value: Array | None = None

    def elements(self) -> list[Dim]:
        """The integers of a scalar or vector, with unknown symbols if they are not known."""
        if self.value is not None:
            return list(self.value.ravel().tolist())
        return [Symbol.unknown() for _ in range(self.shape[0] if self.shape else 1)]

    def integers(self) -> list[int]:
        """As `elements`, for a rule that cannot go on without them."""
        return [int(element) for element in self.elements()]

    def array(self) -> Array:
        if self.value is None or self.value.dtype == object:
            raise NotStatic
        return self.value


class Cut(NamedTuple):
    """One way to compute a node in parts, from matching parts of its inputs."""

    # The axis along which each input is sliced. None, or no entry, is the whole input.
    inputs: tuple[int | None, ...]
    # The axis along which the results join; None if they add up instead.
    output: int | None
    # An input that states the result's shape, so that each part needs its own.
    shape_input: int | None = None
    # An input that only one of the parts that add up may include.
    addend: int | None = None
    # Windows slide along the axis, so a part also reads the edges of its neighbours.
    halo: bool = False
    # The axis along which the results after the first join, if that is another.
    later_outputs: int | None = None

    def results(self, node: Node) -> list[tuple[Value, int]]:
        """Each output with the axis along which it joins; empty if the parts add up."""
        if self.output is None:
            return []
        later = self.output if self.later_outputs is None else self.later_outputs
        return [(v, later if index else self.output) for index, v in enumerate(node.outputs) if v]

    def axis(self, index: int) -> int | None:
        return self.inputs[index] if index < len(self.inputs) else None


# (node, *Operand | None) -> a shape, or a list with one per output. Raises ValueError for
# operands that do not fit: native kernels rely on that to stay in bounds.
ShapeRule: TypeAlias = Callable[..., Shape | list[Shape]]
# (node, *Array | None) -> an array, or a list or tuple with one per output. Never writes to its
# inputs. float16 and bfloat16 inputs arrive as float32, and results are cast to the output types.
NumpyKernel: TypeAlias = Callable[..., Any]
# The type of every output, or a list with one per output, from `node.inputs[i].dtype`.
DTypeRule: TypeAlias = Callable[[Node], DType | list[DType]]
# (node, *Operand | None) -> every valid cut. It sees symbolic shapes, and the node's output types.
CutRule: TypeAlias = Callable[..., Iterable[Cut]]


def dtype_of(node: Node, index: int = 0) -> DType:
    dtype = node.input(index).dtype
    assert dtype is not None, "types are inferred in dependency order"
    return dtype


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    shape: ShapeRule
    kernel: NumpyKernel
    dtype: DTypeRule = dtype_of
    # The inputs whose values, and not just shapes, decide the output's shape.
    needs: tuple[int, ...] = ()
    # (node, *Operand | None) -> the output as an object array of `Dim`, for shape arithmetic.
    symbolic: Callable[..., Array] | None = None
    # Output 0 is the bytes of input 0 under another shape, so it costs no task.
    view: bool = False
    # (output, input) pairs where the output begins with that input, so that it may grow in place.
    extends: tuple[tuple[int, int], ...] = ()
    # The kernel does no arithmetic, so it gets float16 and bfloat16 as they are.
    moves_data: bool = False
    # Only running it tells the output's shape, so it ends a segment.
    data_dependent: bool = False
    # Its inputs may be sequences or optionals, and its shape rule is asked even at unknown ranks.
    takes_containers: bool = False
    # The kernel takes a numpy `Generator` as the keyword `rng`.
    random: bool = False
    # It reads or changes something besides its inputs: a variable, or the other ranks.
    effect: bool = False
    # Without a rule the operator is never cut, and a model that uses it is never batched.
    cut: CutRule | None = None
    # Such as "com.microsoft". Empty for ONNX's own operators and those of the graph builder.
    domain: str = ""

    @property
    def pure(self) -> bool:
        """Whether equal inputs always give equal outputs, and nothing else happens."""
        return not (self.random or self.effect)
