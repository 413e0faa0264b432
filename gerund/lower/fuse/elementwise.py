"""Fuses elementwise nodes: with each other, or onto the end of a heavier node."""

from collections.abc import Iterator, Sequence

from gerund.graph import Node, Value
from gerund.lower.expression import Elementwise
from gerund.lower.fusion import Fuser
from gerund.lower.terms import build_expression, is_elementwise

# These bound the time to compile a kernel and the addresses that it keeps in registers.
_MOST_NODES = 32
_MOST_OPERANDS = 8


def fuse_elementwise(fuser: Fuser) -> None:
    """Give every elementwise node the `Elementwise` form, in groups where that saves a store."""
    for root in reversed(fuser.graph.nodes()):
        if not (fuser.can_wrap(root) and is_elementwise(root)):
            continue
        group = _group_ending_at(fuser, root) if _can_join(fuser, root) else [root]
        if not _fuse_group(fuser, group) and len(group) > 1:
            _fuse_group(fuser, [root])


def epilogues(fuser: Fuser, value: Value) -> Iterator[list[Node]]:
    """Each run of elementwise nodes that the value's producer could apply before it stores.

    The longest comes first and the empty one last. Nodes are in dependency order, and only the
    last one's output is needed elsewhere. Symbolic sizes may still turn out to make that output
    larger than `value`, so a kernel has to check when it binds.
    """
    chain: list[Node] = []
    ends = [0]
    made = [value]
    operands: set[Value] = set()
    # The chain's values that nodes outside it still read, oldest first.
    live = [value]
    while live and len(chain) < _MOST_NODES and fuser.merging:
        if fuser.graph.is_output(live[0]) or len(live[0].uses) > _MOST_NODES:
            break
        waiting = [n for v in live for n in v.consumers if n not in chain]
        ready = (n for n in waiting if not any(_waits_for(v, waiting) for v in n.inputs if v))
        node = next((n for n in ready if _can_join(fuser, n)), None)
        if node is None or _is_broadcast(value, node.output):
            break
        # An earlier node of the chain already reads this output as an outside operand.
        if node.output in operands:
            break
        operands.update(v for v in _operands(node) if v not in made)
        if len(operands) > _MOST_OPERANDS:
            break
        chain.append(node)
        made.append(node.output)
        live = [v for v in made if _is_needed_outside(fuser, v, chain)]
        if live == [node.output]:
            ends.append(len(chain))
    return (chain[:end] for end in reversed(ends))


def prologue(fuser: Fuser, value: Value, readers: Sequence[Node]) -> list[Node]:
    """The elementwise nodes that make a value which only `readers` need, in dependency order."""
    node = value.producer
    if node is None or _is_needed_outside(fuser, value, readers) or not _can_join(fuser, node):
        return []
    return _group_ending_at(fuser, node)


def _waits_for(value: Value, nodes: Sequence[Node]) -> bool:
    """Whether the value comes from one of `nodes` by way of a few elementwise steps."""
    pending = [value]
    for _ in range(_MOST_NODES):
        if not pending:
            break
        producer = pending.pop().producer
        if producer in nodes:
            return True
        if producer and is_elementwise(producer):
            pending += _operands(producer)
    return False


def _group_ending_at(fuser: Fuser, root: Node) -> list[Node]:
    """The root and the producers that nothing else needs, in dependency order."""
    group = [root]
    operands = _operands(root)
    while len(group) < _MOST_NODES:
        for value in operands:
            node = value.producer
            if (
                node is None
                or _is_needed_outside(fuser, value, group)
                # It would be computed again for each element that it is broadcast to.
                or _is_broadcast(value, root.output)
                or not _can_join(fuser, node)
            ):
                continue
            grown = [v for v in dict.fromkeys([*operands, *_operands(node)]) if v is not value]
            if len(grown) <= _MOST_OPERANDS:
                group.append(node)
                operands = grown
                break
        else:
            break
    return group[::-1]


def _fuse_group(fuser: Fuser, group: Sequence[Node]) -> Node | None:
    inputs: list[Value] = []
    form = Elementwise(build_expression(group, inputs))
    return fuser.fuse(group, group[-1], inputs, [group[-1].output], form)


def _can_join(fuser: Fuser, node: Node) -> bool:
    if not (is_elementwise(node) and fuser.can_merge(node)):
        return False
    inputs: list[Value] = []
    return fuser.would_support(node, inputs, Elementwise(build_expression([node], inputs)))


def _operands(node: Node) -> list[Value]:
    values = (v for v in node.inputs if v and (v.constant is None or v.constant.size != 1))
    return list(dict.fromkeys(values))


def _is_needed_outside(fuser: Fuser, value: Value, nodes: Sequence[Node]) -> bool:
    return fuser.graph.is_output(value) or any(user not in nodes for user, _ in value.uses)


def _is_broadcast(value: Value, wider: Value) -> bool:
    """Whether the shapes show that `value` repeats along an axis of `wider`."""
    if value.shape is None or wider.shape is None:
        return False
    padded = (1,) * (len(wider.shape) - len(value.shape)) + value.shape
    return any(a == 1 and b != 1 for a, b in zip(padded, wider.shape, strict=False))
