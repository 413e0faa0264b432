"""The one graph form, from import to planning."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from gerund.errors import Code, GerundError
from gerund.graph.dims import Shape, format_shape
from gerund.graph.dtypes import Array, DType, dtype_name
from gerund.graph.provenance import Provenance, module_in_name

# The logical axes from outermost to innermost in memory; None is row-major.
Layout: TypeAlias = tuple[int, ...] | None

NEWEST_OPSET = 29


class Value:
    """A tensor: a graph input, a constant, or an output of one node.

    A name from the imported graph always means that tensor, so a pass that computes something
    else gives it a fresh name. `aliases` are further imported names of the same tensor.
    """

    __slots__ = (
        "aliases", "cleaned", "constant", "dtype", "layout", "masked", "name", "producer", "shape",
        "uses",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        dtype: DType | None = None,
        shape: Shape | None = None,
        constant: Array | None = None,
    ) -> None:
        self.name = name
        self.dtype = dtype if constant is None else constant.dtype
        self.shape: Shape | None = shape if constant is None else constant.shape
        self.constant = constant
        self.layout: Layout = None
        # -inf is deliberate here, as in attention scores on their way into a Softmax.
        self.masked = False
        # Not guarded: wholly masked rows whose NaN the model replaces, or a filling of +inf.
        self.cleaned = False
        self.aliases: list[str] = []
        self.producer: Node | None = None
        self.uses: dict[tuple[Node, int], None] = {}

    @property
    def consumers(self) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self.uses))

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def holds_objects(self) -> bool:
        """Whether its elements are pointers to Python objects, as strings and containers are."""
        return self.dtype is not None and self.dtype.hasobject

    def __repr__(self) -> str:
        return f"{self.name}: {dtype_name(self.dtype)}{format_shape(self.shape)}"


class Node:
    """One operator application. An omitted optional input or output is None.

    Attributes are ints, floats, strs, arrays, graphs, or lists of those. Subgraphs are closed:
    the last `attrs["captures"]` inputs of the node are also the last inputs of each subgraph.
    A fused node has a `body` whose inputs and outputs match its own by position, and a `form`
    that tells drivers what the body amounts to.
    """

    __slots__ = (
        "attrs", "body", "control_inputs", "control_outputs", "decoded", "domain", "form", "inputs",
        "name", "noted_provenance", "op_type", "opset", "outputs",
    )  # fmt: skip

    def __init__(
        self,
        op_type: str,
        name: str,
        inputs: Iterable[Value | None],
        outputs: Iterable[Value | None],
        attrs: Mapping[str, Any] | None = None,
        *,
        opset: int = NEWEST_OPSET,
        domain: str = "",
    ) -> None:
        self.op_type = op_type
        self.name = name
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self.attrs = dict(attrs or {})
        self.opset = opset
        self.domain = domain
        self.body: Graph | None = None
        self.form: object = None
        # What the operator made of the attributes, which must not change afterwards.
        self.decoded: object = None
        # None leaves it to the name.
        self.noted_provenance: Provenance | None = None
        self.control_inputs: dict[Node, None] = {}
        self.control_outputs: dict[Node, None] = {}

    def input(self, index: int) -> Value:
        """An input that the operator requires."""
        value = self.optional_input(index)
        if value is None:
            raise GerundError(Code.INVALID_MODEL, f"{self} lacks input {index}")
        return value

    def optional_input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def output(self) -> Value:
        """The first output."""
        if not self.outputs or self.outputs[0] is None:
            raise GerundError(Code.INVALID_MODEL, f"{self} lacks its first output")
        return self.outputs[0]

    @property
    def provenance(self) -> Provenance:
        return self.noted_provenance or Provenance(module_in_name(self.name))

    @property
    def subgraphs(self) -> list[Graph]:
        return [attr for attr in self.attrs.values() if isinstance(attr, Graph)]

    @property
    def touches_objects(self) -> bool:
        """Such a node runs alone in numpy: no plan, arena or native kernel may see it."""
        return any(value and value.holds_objects for value in (*self.inputs, *self.outputs))

    def predecessors(self) -> list[Node]:
        producers = (value.producer for value in self.inputs if value and value.producer)
        return list(dict.fromkeys([*producers, *self.control_inputs]))

    def successors(self) -> list[Node]:
        consumers = (node for value in self.outputs if value for node, _ in value.uses)
        return list(dict.fromkeys([*consumers, *self.control_outputs]))

    def set_input(self, index: int, value: Value | None) -> None:
        if old := self.inputs[index]:
            del old.uses[self, index]
        self.inputs[index] = value
        if value:
            value.uses[self, index] = None

    def run_after(self, earlier: Node) -> None:
        """Add a control edge."""
        if earlier is not self:
            self.control_inputs[earlier] = None
            earlier.control_outputs[self] = None

    def __repr__(self) -> str:
        return f"{self.op_type} {self.name!r}"


class Graph:
    """Nodes with their inputs and named outputs. Every edit costs only what it touches."""

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.inputs: list[Value] = []
        # What an input is when a request leaves it out.
        self.defaults: dict[str, Array] = {}
        self._outputs: dict[str, Value] = {}
        self._output_names: dict[Value, list[str]] = {}
        self._nodes: dict[Node, None] = {}
        self._names: dict[str, int] = {}

    @property
    def outputs(self) -> Mapping[str, Value]:
        """By public name. Two names may share a value, which may be an input or a constant."""
        return self._outputs

    def add_input(self, value: Value) -> Value:
        self.reserve_name(value.name)
        self.inputs.append(value)
        return value

    def set_output(self, name: str, value: Value) -> None:
        if name in self._outputs:
            self._output_names[self._outputs[name]].remove(name)
        self._outputs[name] = value
        self._output_names.setdefault(value, []).append(name)

    def is_output(self, value: Value) -> bool:
        return bool(self._output_names.get(value))

    def reserve_name(self, name: str) -> None:
        self._names.setdefault(name, 0)

    def fresh_name(self, hint: str) -> str:
        """A name that no node or value of this graph has had."""
        name = hint
        while name in self._names:
            self._names[hint] += 1
            name = f"{hint}~{self._names[hint]}"
        self.reserve_name(name)
        return name

    def new_constant(self, hint: str, array: Array) -> Value:
        return Value(self.fresh_name(hint), constant=array)

    def add(self, node: Node) -> Node:
        """Add a node anywhere; `nodes` finds its place."""
        self._nodes[node] = None
        self.reserve_name(node.name)
        for index, value in enumerate(node.inputs):
            if value:
                value.uses[node, index] = None
                self.reserve_name(value.name)
        for value in node.outputs:
            if value:
                value.producer = node
                self.reserve_name(value.name)
        return node

    def remove(self, node: Node) -> None:
        """Unlink a node and drop its edges. Its outputs need a new producer or no consumer."""
        del self._nodes[node]
        for index, value in enumerate(node.inputs):
            if value:
                del value.uses[node, index]
        for value in node.outputs:
            if value and value.producer is node:
                value.producer = None
        for earlier in node.control_inputs:
            del earlier.control_outputs[node]
        for later in node.control_outputs:
            del later.control_inputs[node]
        node.control_inputs, node.control_outputs = {}, {}

    def replace_uses(self, old: Value, new: Value) -> None:
        """Let `new`, which is the same tensor, stand for `old` and answer to its names."""
        for node, index in list(old.uses):
            node.set_input(index, new)
        for name in list(self._output_names.get(old, ())):
            self.set_output(name, new)
        moved = old.aliases
        moved.append(old.name)
        # Extending the longer list keeps a long chain of removals linear.
        if len(moved) > len(new.aliases):
            moved, new.aliases = new.aliases, moved
        new.aliases += moved
        old.aliases = []

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def __len__(self) -> int:
        return len(self._nodes)

    def __bool__(self) -> bool:
        return True

    def nodes(self) -> list[Node]:
        """Every node after all that it depends on, otherwise in the order of adding."""
        return dependency_order(list(self._nodes))

    def walk(self) -> Iterator[Node]:
        """The nodes of this graph and of its subgraphs."""
        for node in self.nodes():
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.walk()

    def values(self) -> list[Value]:
        """Inputs, constants and node outputs, each once."""
        touched = (v for node in self.nodes() for v in (*node.inputs, *node.outputs) if v)
        return list(dict.fromkeys([*self.inputs, *touched, *self._outputs.values()]))

    def copy(self) -> Graph:
        """A copy that shares only the arrays."""
        twin = Graph(self.name)
        twin.defaults = dict(self.defaults)
        twin._names = dict(self._names)
        values = {value: copy_value(value) for value in self.values()}
        twin.inputs = [values[value] for value in self.inputs]
        nodes: dict[Node, Node] = {}
        for node in self.nodes():
            nodes[node] = twin.add(copy_node(node, values))
            for earlier in node.control_inputs:
                nodes[node].run_after(nodes[earlier])
        for name, value in self._outputs.items():
            twin.set_output(name, values[value])
        return twin


def copy_value(value: Value) -> Value:
    """An unconnected value with the same names and type."""
    twin = Value(value.name, value.dtype, value.shape, value.constant)
    twin.layout, twin.masked, twin.aliases = value.layout, value.masked, list(value.aliases)
    twin.cleaned = value.cleaned
    return twin


def copy_node(node: Node, values: Mapping[Value, Value]) -> Node:
    """A node like this one over other values, in no graph yet and without control edges."""
    twin = Node(
        node.op_type,
        node.name,
        (value and values[value] for value in node.inputs),
        (value and values[value] for value in node.outputs),
        {key: a.copy() if isinstance(a, Graph) else a for key, a in node.attrs.items()},
        opset=node.opset,
        domain=node.domain,
    )
    twin.body, twin.form = node.body and node.body.copy(), node.form
    twin.decoded, twin.noted_provenance = node.decoded, node.noted_provenance
    return twin


def dependency_order(roots: Sequence[Node]) -> list[Node]:
    """The roots and all that they depend on, dependencies first, without recursion."""
    done: dict[Node, None] = {}
    for root in roots:
        if root in done:
            continue
        if _is_ready(root, done):
            done[root] = None
            continue
        path = {root: iter(root.predecessors())}
        while path:
            node = next(reversed(path))
            earlier = next((other for other in path[node] if other not in done), None)
            if earlier is None:
                path.popitem()
                done[node] = None
            elif earlier in path:
                raise GerundError(Code.INVALID_MODEL, f"the graph has a cycle through {earlier}")
            else:
                path[earlier] = iter(earlier.predecessors())
    return list(done)


def _is_ready(node: Node, done: Mapping[Node, None]) -> bool:
    """Nodes mostly stand in order already, and then need no search."""
    for value in node.inputs:
        if value and value.producer and value.producer not in done:
            return False
    return not node.control_inputs
