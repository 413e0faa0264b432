"""Replaces a set of nodes by one that keeps them as its body."""

from collections.abc import Iterable, Sequence

from gerund.graph import Graph, Node, Value
from gerund.graph.ir import copy_node, copy_value
from gerund.lower.planned import planned_nodes
from gerund.lower.target import Target
from gerund.ops import find_operator, needed_inputs

FUSED_DOMAIN = "gerund.fused"
# The operators from outside ONNX's own domain that a fusion may hold.
_FOREIGN_MEMBERS = frozenset({("com.microsoft", "MatMulNBits")})

# A fusion that cannot be shown to be free of cycles within this many steps is not made.
_LONGEST_CYCLE_SEARCH = 2000


class Fuser:
    """Makes the fusions that are safe in one graph and that its target supports."""

    def __init__(
        self, graph: Graph, target: Target, *, merging: bool, unplanned: Iterable[Node] = ()
    ) -> None:
        """`unplanned` may be fused even if the planner could compute them."""
        self.graph = graph
        self.target = target
        # If False, a fusion holds exactly one node.
        self.merging = merging
        self._planned = planned_nodes(graph).difference(unplanned)
        self._variables: set[Value | None] = set()
        for node in graph.nodes():
            operator = find_operator(node)
            if operator and (
                operator.name in ("Variable", "Assign")
                or (operator.view and node.inputs[0] in self._variables)
            ):
                self._variables.add(node.output)

    def candidates(self, *op_types: str) -> Iterable[Node]:
        """The nodes of these types in dependency order, skipping those fused meanwhile."""
        return (n for n in self.graph.nodes() if n.op_type in op_types and self.can_wrap(n))

    def can_wrap(self, node: Node) -> bool:
        """Whether the node may be the only member of a fusion."""
        is_foreign = node.domain and (node.domain, node.op_type) not in _FOREIGN_MEMBERS
        if is_foreign or node in self._planned or node.touches_objects:
            return False
        return node in self.graph

    def can_merge(self, node: Node) -> bool:
        """Whether the node may share a fusion with others."""
        if not (self.merging and self.can_wrap(node)):
            return False
        operator = find_operator(node)
        return (
            operator is not None
            and operator.pure
            and not operator.data_dependent
            and not (node.control_inputs or node.control_outputs)
            and self._variables.isdisjoint(node.inputs)
            and all(map(self.is_planned, needed_inputs(node)))
        )

    def is_planned(self, value: Value) -> bool:
        """Whether the planner computes the value from shapes, so that no task does."""
        return value.constant is not None or value.producer in self._planned

    def producer(self, value: Value, *op_types: str) -> Node | None:
        """The value's producer, if it can be merged and has one of these types."""
        node = value.producer
        return node if node and node.op_type in op_types and self.can_merge(node) else None

    def sole_consumer(self, value: Value, *op_types: str) -> Node | None:
        """The only node that needs the value, if it can be merged and has one of these types."""
        if self.graph.is_output(value) or not value.uses:
            return None
        node = next(iter(value.uses))[0]
        if any(user is not node for user, _ in value.uses):
            return None
        return node if node.op_type in op_types and self.can_merge(node) else None

    def fuse(
        self,
        nodes: Iterable[Node],
        main: Node,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        form: object,
        op_type: str | None = None,
    ) -> Node | None:
        """Put one node, named after `main`, in the place of `nodes`; None if that cannot be.

        Its inputs begin with `inputs`, where a value may repeat. Whatever else the nodes read is
        appended, except constants, which stay in the body.
        """
        members = list(dict.fromkeys(nodes))
        if not self._is_safe(members, inputs, outputs):
            return None
        fused = _assemble(members, main, inputs, outputs, form, op_type)
        if not self.target.supports(fused):
            return None
        before, after = list(main.control_inputs), list(main.control_outputs)
        for node in members:
            self.graph.remove(node)
        self.graph.add(fused)
        for earlier in before:
            fused.run_after(earlier)
        for later in after:
            later.run_after(fused)
        return fused

    def would_support(self, node: Node, inputs: Sequence[Value], form: object) -> bool:
        """Whether the target takes the node alone in this form."""
        return self.target.supports(_assemble([node], node, inputs, [node.output], form, None))

    def _is_safe(
        self, members: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> bool:
        inside = set(members)
        if not all(map(self.can_merge if len(members) > 1 else self.can_wrap, members)):
            return False
        if any(value.producer in inside for value in inputs):
            return False
        swallowed = (v for node in members for v in node.outputs if v and v not in outputs)
        for value in swallowed:
            if self.graph.is_output(value) or any(user not in inside for user, _ in value.uses):
                return False
        # Fusing makes a cycle if an output leads, through outside nodes, back to a member. That
        # cannot happen if only one member's outputs leave the fusion: it depends on all the others,
        # so the graph would have had the cycle already.
        if all(v.consumers and inside.issuperset(v.consumers) for v in outputs[1:]):
            return True
        return len({value.producer for value in outputs}) == 1 or not _may_feed_itself(inside)


def _may_feed_itself(inside: set[Node]) -> bool:
    sources = [set(node.predecessors()) for node in inside]
    # The search goes backwards from the members' inputs. It can skip a node that feeds every member
    # at the start of the fusion, since no member can come before such a node.
    seen = set.intersection(*(nodes for nodes in sources if nodes.isdisjoint(inside)))
    pending = list(set.union(*sources) - inside - seen)
    while pending and len(seen) < _LONGEST_CYCLE_SEARCH:
        node = pending.pop()
        if node in inside:
            return True
        if node not in seen:
            seen.add(node)
            pending += node.predecessors()
    return bool(pending)


def _assemble(
    members: Sequence[Node],
    main: Node,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    form: object,
    op_type: str | None,
) -> Node:
    made = [value for node in members for value in node.outputs if value]
    read = [value for node in members for value in node.inputs if value]
    twins = {value: copy_value(value) for value in dict.fromkeys([*inputs, *read, *made])}
    accounted = {*inputs, *made}
    outer = [*inputs, *(v for v in twins if v.constant is None and v not in accounted)]
    body = Graph(main.name)
    for position, value in enumerate(outer):
        body.add_input(twins[value] if outer.index(value) == position else copy_value(value))
    for node in members:
        body.add(copy_node(node, twins))
    for value in outputs:
        body.set_output(value.name, twins[value])
    fused = Node(op_type or main.op_type, main.name, outer, outputs, domain=FUSED_DOMAIN)
    fused.body, fused.form = body, form
    return fused
