"""Gives GroupQueryAttention the form in which a driver appends to its caches in place."""

import numpy as np

from gerund.graph import Node, Symbol
from gerund.graph.dtypes import FLOAT32
from gerund.lower.caches import can_append
from gerund.lower.expression import CONSTANT, OPERAND, RESULT, Check, Expression, Term
from gerund.lower.forms import CachedAttention
from gerund.lower.fusion import Fuser
from gerund.lower.planned import READS_ONLY_SHAPE
from gerund.ops.core.operator import dtype_of
from gerund.ops.grouped_attention import Input, Settings, score_scale


def form_grouped_attention(fuser: Fuser) -> None:
    for node in fuser.graph.nodes():
        if (node.domain, node.op_type) != ("com.microsoft", "GroupQueryAttention"):
            continue
        if can_append(fuser.graph, node) and not any(node.outputs[3:]):
            node.form = _form(node)
            if not fuser.target.supports(node):
                node.form = None


def _form(node: Node) -> CachedAttention | None:
    presents = [value for value in node.outputs[1:3] if value]
    if any(user.op_type not in READS_ONLY_SHAPE for v in presents for user in v.consumers):
        return None
    # The kernel is compiled for the size of a head.
    shape, settings = presents[0].shape, Settings.of(node)
    if not shape or isinstance(size := shape[3], Symbol) or settings.evicts:
        return None
    scores = _scores(node, score_scale(node, size), settings.softcap)
    return CachedAttention(settings.heads, settings.shared_heads, size, size, scores)


def _scores(node: Node, scale: float, softcap: float) -> Expression:
    terms = [Term(RESULT, FLOAT32)]

    def apply(op: str, other: Term | float, check: Check = Check.NONE) -> None:
        if not isinstance(other, Term):
            other = Term(CONSTANT, FLOAT32, literal=np.float32(other).tobytes())
        terms.extend((other, Term(op, FLOAT32, (len(terms) - 1, len(terms)), check=check)))

    has_bias = bool(node.optional_input(Input.ATTENTION_BIAS))
    # The cap and the bias would each hide an overflow of the products.
    apply("Mul", scale, Check.FINITE if softcap or has_bias else Check.NONE)
    if softcap:
        apply("Div", softcap)
        terms.append(Term("Tanh", FLOAT32, (len(terms) - 1,)))
        apply("Mul", softcap)
    if has_bias:
        apply("Add", Term(OPERAND, dtype_of(node), index=int(Input.ATTENTION_BIAS)))
    return Expression(tuple(terms), Check.MASKED if has_bias else Check.FINITE)
