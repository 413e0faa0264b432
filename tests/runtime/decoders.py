"""Tiny decoders with two layers, in the forms that exporters write."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

from tests.runtime.support import floats

HEADS, SHARED, SIZE, WORDS, CONTEXT = 4, 2, 16, 50, 1100
HIDDEN = HEADS * SIZE
KEEP = {
    f"present.{layer}.{kind}": f"past_key_values.{layer}.{kind}"
    for layer in range(2)
    for kind in ("key", "value")
}

# As the onnxruntime-genai builder writes it.
_GROUPED = """
    counts = ReduceSum<keepdims = 0>(attention_mask, one)
    last = Sub(counts, one)
    seqlens = Cast<to = 6>(last)
    sizes = Shape(attention_mask)
    total64 = Gather(sizes, unit)
    total = Cast<to = 6>(total64)
"""
_GROUPED_LAYER = """
    qkv# = MatMul(x#, wqkv#)
    mixed#, "present.#.key", "present.#.value" = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
        (qkv#, , , "past_key_values.#.key", "past_key_values.#.value", seqlens, total, cos, sin)
"""
# As PyTorch and optimum write a Llama: the mask is cut to the shape of the present keys.
_CONCAT = """
    past_size = Shape<start = 2, end = 3>("past_key_values.0.key")
    new_size = Shape<start = 1>(input_ids)
    total_size = Add(past_size, new_size)
    past_length = Squeeze(past_size)
    total_length = Squeeze(total_size)
    query_range = Range(past_length, total_length, unit)
    queries = Unsqueeze(query_range, one)
    keys = Range(nought, total_length, unit)
    behind = Sub(queries, keys)
    earlier = GreaterOrEqual(behind, nought)
    near = Less(behind, window)
    causal = And(earlier, near)
    padding = Unsqueeze(attention_mask, middle)
    unpadded = Cast<to = 9>(padding)
    visible = And(causal, unpadded)
    mask = Where(visible, zero, lowest)
"""
_REPEAT = """
    @grouped# = Unsqueeze("present.#.@", two)
    @copies# = Expand(@grouped#, twice)
    @length# = Shape<start = 2, end = 3>("present.#.@")
    @batch# = Shape<end = 1>("present.#.@")
    @shape# = Concat<axis = 0>(@batch#, heads, @length#, size)
    @s# = Reshape(@copies#, @shape#)
"""
_CONCAT_LAYER = (
    "".join(
        f"""
    {name}flat# = MatMul(x#, w{name}#)
    {name}split# = Reshape({name}flat#, by_head)
    {name}# = Transpose<perm = [0, 2, 1, 3]>({name}split#)"""
        for name in "qkv"
    )
    + """
    qturned# = RotaryEmbedding(q#, cos, sin, position_ids)
    kturned# = RotaryEmbedding(k#, cos, sin, position_ids)
    "present.#.key" = Concat<axis = -2>("past_key_values.#.key", kturned#)
    "present.#.value" = Concat<axis = -2>("past_key_values.#.value", v#)
    """
    + _REPEAT.replace("@", "key")
    + _REPEAT.replace("@", "value")
    + """
    columns# = Transpose<perm = [0, 1, 3, 2]>(keys#)
    products# = MatMul(qturned#, columns#)
    scaled# = Mul(products#, scale)
    cut# = Slice(mask, start, keylength#, three)
    scores# = Add(scaled#, cut#)
    weights# = Softmax<axis = -1>(scores#)
    by_position# = MatMul(weights#, values#)
    merged# = Transpose<perm = [0, 2, 1, 3]>(by_position#)
    mixed# = Reshape(merged#, flat)
    """
)
# Positions that follow from the past's length cannot differ between the rows of a batch.
_OWN_POSITIONS = "position_ids = Unsqueeze(query_range, start)"


def decoder(form, *, window=2**40, position_ids=True):
    """`form` is "grouped" or "concat"."""
    inputs = ["int64[batch, sequence] input_ids", "int64[batch, total] attention_mask"]
    inputs += ["int64[batch, sequence] position_ids"] * (form == "concat" and position_ids)
    inputs += [f'float[batch, {SHARED}, past, {SIZE}] "{name}"' for name in KEEP.values()]
    outputs = [f'float[batch, {SHARED}, total, {SIZE}] "{name}"' for name in KEEP]
    body, layer = (_GROUPED, _GROUPED_LAYER) if form == "grouped" else (_CONCAT, _CONCAT_LAYER)
    body += _OWN_POSITIONS * (not position_ids) + "\nx0 = Gather(embeddings, input_ids)"
    for number in range(2):
        body += (layer + f"x{number + 1} = Add(x#, mixed#)").replace("#", str(number))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>
        decoder ({", ".join(inputs)})
            => (float[batch, sequence, {WORDS}] logits, {", ".join(outputs)})
        {{ {body} logits = MatMul(x2, head) }}"""
    )
    read = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name)
        for name, array in _constants(window).items()
        if name in read
    )
    return model


def _constants(window):
    angles = np.outer(np.arange(CONTEXT), 0.5 ** np.arange(SIZE // 2)).astype(np.float32)
    constants = {
        **{"nought": 0, "unit": 1, "start": [0], "one": [1], "two": [2], "three": [3]},
        **{"middle": [1, 2], "twice": [1, 1, HEADS // SHARED, 1, 1], "window": window},
        **{"heads": [HEADS], "size": [SIZE], "by_head": [0, 0, -1, SIZE], "flat": [0, 0, HIDDEN]},
        **{"zero": np.float32(0), "lowest": np.float32(-np.inf), "scale": np.float32(SIZE**-0.5)},
        **{"cos": np.cos(angles), "sin": np.sin(angles)},
        **{"embeddings": floats(WORDS, HIDDEN), "head": floats(HIDDEN, WORDS)},
    }
    for layer, weights in enumerate(floats(2, HIDDEN, (HEADS + 2 * SHARED) * SIZE) / 8):
        parts = np.split(weights, [HIDDEN, HIDDEN + SHARED * SIZE], 1)
        constants |= {f"w{name}{layer}": part for name, part in zip("qkv", parts, strict=True)}
        constants[f"wqkv{layer}"] = weights
    return constants


def words(count, seed=0):
    return np.random.default_rng(seed).integers(0, WORDS, count).tolist()


def step_inputs(model, tokens, past):
    """The inputs besides the caches, for tokens that follow `past` others."""
    inputs = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, past + len(tokens)), np.int64),
        "position_ids": past + np.arange(len(tokens))[None],
    }
    return {info.name: inputs[info.name] for info in model.graph.input if info.name in inputs}


def first_inputs(model, tokens):
    empty = np.empty((1, SHARED, 0, SIZE), np.float32)
    return step_inputs(model, tokens, 0) | dict.fromkeys(KEEP.values(), empty)
