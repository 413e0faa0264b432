"""The first layer of BERT and its kin, which ONNX Runtime's optimiser makes one operator."""

from collections.abc import Callable

from gerund.compiler.contrib.body import Body, Expansion, integers
from gerund.graph.dtypes import INT32


def _total(
    body: Body, look_up: Callable[[int, str], str], ids: str, segments: str, positions: str
) -> str:
    """`look_up` takes 0 for the words' table, 1 for the positions' and 2 for the segments'."""
    positions = positions or body.counting_to(body.size(ids, 1))
    total = body.op("Add", look_up(0, ids), look_up(1, positions))
    return body.plus(total, segments and look_up(2, segments))


def _normalized(body: Body, total: str, scale: str, shift: str) -> str:
    epsilon = body.attrs.get("epsilon", 1e-12)
    return body.op("LayerNormalization", total, scale, shift, epsilon=epsilon)


def _lengths(body: Body, ids: str, mask: str) -> str:
    """Each row's count of tokens, which Attention takes as its mask; zeros without a mask."""
    if not body.wants(1):
        return ""
    if not mask:
        return body.op("Expand", body.number(0, ids), body.size(ids, 0))
    ones = body.cast(body.op("Equal", mask, body.number(1, mask)), INT32)
    return body.op("ReduceSum", ones, integers(1), keepdims=0)


def _embed(
    body: Body,
    ids: str,
    segments: str,
    word_table: str,
    position_table: str,
    segment_table: str,
    scale: str,
    shift: str,
    mask: str = "",
    positions: str = "",
) -> list[str]:
    def look_up(table: int, indices: str) -> str:
        return body.op("Gather", (word_table, position_table, segment_table)[table], indices)

    total = _total(body, look_up, ids, segments, positions)
    return [_normalized(body, total, scale, shift), _lengths(body, ids, mask), total]


def _embed_quantized(body: Body, ids: str, segments: str, *inputs: str) -> list[str]:
    """Three tables, the norm's scale and shift, the mask, and then five scales and zero points."""
    if len(inputs) != 16:
        raise ValueError(f"it has {len(inputs) + 2} inputs, but takes 18")
    steps, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]

    def reals(index: int, given: str) -> str:
        return body.op("DequantizeLinear", given, scales[index], zeros[index])

    def look_up(table: int, indices: str) -> str:
        return reals(table, body.op("Gather", steps[table], indices))

    total = _total(body, look_up, ids, segments, "")
    result = _normalized(body, total, reals(3, steps[3]), reals(4, steps[4]))
    return [result, _lengths(body, ids, mask)]


EXPANSIONS: tuple[tuple[str, Expansion], ...] = (
    ("EmbedLayerNormalization", _embed),
    ("QEmbedLayerNormalization", _embed_quantized),
)
