"""Builds a graph in Python, for `gerund.Session` or `compile_model`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gerund.errors import Code, GerundError
from gerund.graph.dims import Dim, Symbol
from gerund.graph.dtypes import ONNX_NUMBERS, STRING, Array, DType
from gerund.graph.effects import DEVICE_INDEX
from gerund.graph.ir import NEWEST_OPSET, Graph, Node, Value
from gerund.wire.strings import as_strings, holds_text

# A value of this builder, an array or numpy scalar to become a constant, or None to leave one out.
Operand: TypeAlias = Value | Array | np.generic | None


class GraphBuilder:
    """Reads and assignments of a variable happen in the order in which they are written.

    Types are inferred, and nodes checked, when the graph is compiled.
    """

    def __init__(self, name: str = "graph", *, opset: int = NEWEST_OPSET) -> None:
        self._graph = Graph(name)
        self._opset = opset
        self._values: set[Value] = set()
        self._declared: dict[str, Value] = {}
        self._variables: dict[Value, str] = {}
        # By variable: its latest Assign, and the nodes that have read it since.
        self._writer: dict[str, Node] = {}
        self._readers: dict[str, list[Node]] = {}

    def input(
        self,
        name: str,
        dtype: DTypeLike,
        shape: Sequence[int | str | None] | None,
        *,
        default: ArrayLike | None = None,
    ) -> Value:
        """A str in the shape names a size that requests choose, and None is an unnamed one."""
        sizes = None if shape is None else tuple(map(_dimension, shape))
        value = Value(self._claim(name, name), _supported(np.dtype(dtype)), sizes)
        if default is not None:
            self._graph.defaults[name] = _frozen(default, dtype)
        self._values.add(self._graph.add_input(value))
        return value

    def constant(
        self, array: ArrayLike, dtype: DTypeLike | None = None, *, name: str | None = None
    ) -> Value:
        value = Value(self._claim(name, "constant"), constant=_frozen(array, dtype))
        self._values.add(value)
        return value

    def op(
        self,
        op_type: str,
        /,
        *inputs: Operand,
        name: str | None = None,
        after: Iterable[Node | Value] = (),
        **attrs: Any,
    ) -> Value:
        """Apply an operator with one output, which is named as the node is."""
        return self.node(op_type, inputs, attrs, name=name, after=after).output

    def node(
        self,
        op_type: str,
        inputs: Iterable[Operand],
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: int = 1,
        name: str | None = None,
        after: Iterable[Node | Value] = (),
        opset: int | None = None,
        domain: str = "",
    ) -> Node:
        """As `op`, for several outputs (NAME, NAME:1, ...) or another opset or domain."""
        settings = {key: _setting(key, setting) for key, setting in (attrs or {}).items()}
        operands = [self._operand(operand) for operand in inputs]
        earlier = [self._node_of(item) for item in after]
        if op_type == "Assign" and not (operands and operands[0] in self._variables):
            raise GerundError(Code.INVALID_ARGUMENT, "an Assign's first input must be a variable")
        name = self._claim(name, op_type)
        names = (self._graph.fresh_name(f"{name}:{i}") if i else name for i in range(outputs))
        results = [Value(result) for result in names]
        opset = opset or self._opset
        node = Node(op_type, name, operands, results, settings, opset=opset, domain=domain)
        self._values.update(results)
        self._graph.add(node)
        for other in earlier:
            node.run_after(other)
        self._keep_written_order(node)
        return node

    def variable(self, name: str, initial: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        """A variable that keeps its value between runs. A session's graphs share it by name."""
        if name in self._declared:
            raise GerundError(Code.ALREADY_EXISTS, f"the variable {name!r} is already declared")
        settings = {"variable": name, "initial": _frozen(initial, dtype)}
        self._declared[name] = self.node("Variable", (), settings, name=name).output
        return self._declared[name]

    def device_index(self) -> Value:
        """The rank on which the graph runs, as an int64 vector of one element."""
        return self._declared.get(DEVICE_INDEX) or self.variable(DEVICE_INDEX, [0], np.int64)

    def assign(self, variable: Value, value: Operand, *, name: str | None = None) -> Value:
        """Overwrite a variable. The result is that same variable."""
        return self.op("Assign", variable, value, name=name)

    def snapshot(self, value: Value, *, name: str | None = None) -> Value:
        """The value as it is now, whatever is assigned later."""
        return self.op("Snapshot", value, name=name)

    def framework_op(
        self, original_type: str, /, *inputs: Operand, name: str | None = None, **attrs: Any
    ) -> Value:
        """A node from another framework, which counts as `original_type`."""
        return self.op("FrameworkOp", *inputs, name=name, original_type=original_type, **attrs)

    def control_edge(self, earlier: Node | Value, later: Node | Value) -> None:
        """Make one node wait for another. A value stands for the node that computes it."""
        self._node_of(later).run_after(self._node_of(earlier))

    def output(self, name: str, value: Value) -> None:
        """Return a value under this name; a variable is returned as it is at this point."""
        if name in self._graph.outputs:
            raise GerundError(Code.ALREADY_EXISTS, f"the graph already has an output {name!r}")
        self._operand(value)
        self._graph.set_output(name, self.snapshot(value) if value in self._variables else value)

    def build(self) -> Graph:
        """The graph so far. Building on does not change it."""
        graph = self._graph.copy()
        for name, value in graph.outputs.items():
            if graph.fresh_name(name) == name:
                value.aliases.append(name)
        return graph

    def _keep_written_order(self, node: Node) -> None:
        if node.op_type == "Variable":
            self._variables[node.output] = node.attrs.get("variable", "")
        earlier = []
        for variable in (self._variables[v] for v in node.inputs if v in self._variables):
            earlier += [self._writer[variable]] if variable in self._writer else []
            self._readers.setdefault(variable, []).append(node)
        if node.op_type == "Assign":
            variable = self._variables[node.output] = self._variables[node.input(0)]
            earlier += self._readers.pop(variable)
            self._writer[variable] = node
        implied = set(node.predecessors())
        for other in earlier:
            if other not in implied:
                node.run_after(other)

    def _claim(self, name: str | None, hint: str) -> str:
        fresh = self._graph.fresh_name(name or hint)
        if name is not None and fresh != name:
            raise GerundError(Code.ALREADY_EXISTS, f"the name {name!r} is empty or already used")
        return fresh

    def _operand(self, operand: Operand) -> Value | None:
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(operand)
        if operand is None or (isinstance(operand, Value) and operand in self._values):
            return operand
        message = f"{operand!r} is neither a value of this builder nor a numpy array"
        raise GerundError(Code.INVALID_ARGUMENT, message)

    def _node_of(self, item: Node | Value) -> Node:
        node = item.producer if isinstance(item, Value) else item
        if node is None or node not in self._graph:
            message = f"a control edge needs a node of this builder, which {item!r} is not"
            raise GerundError(Code.INVALID_ARGUMENT, message)
        return node


def _dimension(size: int | str | None) -> Dim:
    if isinstance(size, str) and size not in ("", "?"):
        return Symbol.named(size)
    return Symbol.unknown() if size is None or isinstance(size, str) or size < 0 else int(size)


def _supported(dtype: DType) -> DType:
    if dtype.kind in "STU":
        return STRING
    native = dtype.newbyteorder("=") if not dtype.isnative else dtype
    if native not in ONNX_NUMBERS:
        raise GerundError(Code.UNSUPPORTED, f"the element type {dtype} is not supported")
    return native


def _frozen(source: ArrayLike, dtype: DTypeLike | None) -> Array:
    given = as_strings("a constant", source) if holds_text(source) else np.asarray(source, dtype)
    array = given.astype(_supported(given.dtype), order="C")
    array.flags.writeable = False
    return array


def _setting(key: str, setting: Any) -> Any:
    match setting:
        case np.generic():
            return _setting(key, setting.item())
        case int() if -(2**63) <= setting < 2**63:
            return int(setting)
        case float() | str():
            return setting
        case bytes():
            return _frozen(np.frombuffer(setting, np.uint8), None)
        case Graph():
            return setting.copy()
        case np.ndarray():
            return _frozen(setting, None)
        case list() | tuple() if not any(isinstance(item, Graph) for item in setting):
            return [_setting(key, item) for item in setting]
    raise GerundError(Code.INVALID_ARGUMENT, f"the attribute {key!r} cannot be {setting!r}")
