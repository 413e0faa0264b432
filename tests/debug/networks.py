"""Small models to look inside. An operator is called TYPE_OUTPUT unless it has a name."""

import numpy as np
import onnx
from onnx import numpy_helper

from gerund.compiler import compile_model
from gerund.format import write_gem
from gerund.graph import Graph
from tests.runtime.support import floats, parse, run_onnxruntime


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def save(model, stem):
    if isinstance(model, Graph):
        write_gem(compile_model(model), stem.with_suffix(".gem"))
        return stem.with_suffix(".gem")
    onnx.save(model, stem.with_suffix(".onnx"))
    return stem.with_suffix(".onnx")


def every_value(model, inputs):
    """What ONNX Runtime computes for each operator's output."""
    marked = onnx.ModelProto()
    marked.CopyFrom(model)
    del marked.graph.output[:]
    nodes = (node for node in model.graph.node if node.op_type != "Constant")
    marked.graph.output.extend(
        onnx.ValueInfoProto(name=n) for node in nodes for n in node.output if n
    )
    return run_onnxruntime(marked, inputs)


def read_step(stream):
    """The records up to the next step's end."""
    records = []
    while (record := stream.get(60)).kind != "step_end":
        records.append(record)
    return records


def transformer(nudge=0.0):
    """Convolution, attention and fused chains: values in another layout, in views, and hidden."""
    return with_weights(
        """
        net (float[batch, 8, 6, 6] image) => (float[batch, 36, 16] y)
        <int64[3] rows = {0, 16, 36}, int64[4] heads = {0, 36, 2, 8}, int64[3] flat = {0, 36, 16},
         float scale = {0.25}>
        {
            conv = Conv <pads = [1, 1, 1, 1]> (image, filters)
            active = Relu(conv)
            again = Conv <pads = [1, 1, 1, 1]> (active, more_filters)
            same = Identity(again)
            pixels = Reshape(same, rows)
            tokens = Transpose <perm = [0, 2, 1]> (pixels)
            product = MatMul(tokens, weights)
            biased = Add(product, bias)
            split = Reshape(biased, heads)
            q = Transpose <perm = [0, 2, 1, 3]> (split)
            k = Transpose <perm = [0, 2, 3, 1]> (split)
            scores = MatMul(q, k)
            scaled = Mul(scores, scale)
            chances = Softmax(scaled)
            mixed = MatMul(chances, q)
            joined = Transpose <perm = [0, 2, 1, 3]> (mixed)
            context = Reshape(joined, flat)
            residual = Add(context, tokens)
            y = Tanh(residual)
        }""",
        filters=floats(16, 8, 3, 3) / 8,
        more_filters=floats(16, 16, 3, 3) / 12,
        weights=floats(16, 16) / 4 + np.float32(nudge),
        bias=floats(16),
    )


def image(batch=1):
    return {"image": floats(batch, 8, 6, 6)}


def traps():
    """A branch for each place where NaN or Inf can arise. `safe_inputs` sets off none of them."""
    return with_weights(
        """
        traps (float[8] chain, float[8] hidden, float[4, 16] rows, float[1, 2, 8, 8] q,
               float[1, 1, 1, 8] mask, float[8] narrow, float[2] carried, int64[2] ids,
               float[1, 8, 8, 8] picture, float16[4, 16] halves)
           => (float[8] chained, float[8] squashed, float[4, 16] rectified, float[1, 2, 8, 8] mixed,
               float16[8] clipped, float[2] looped, float[2, 16] looked_up,
               float[1, 8, 8, 8] convolved, float16[4, 16] shifted)
        <float one = {1}, int64 turns = {5}>
        {
            moved = Add(chain, one)
            logged = Log(moved)
            rooted = Sqrt(logged)
            chained = Mul(rooted, chain)

            grown = Exp(hidden)
            squashed = Sigmoid(grown)

            product = MatMul(rows, weights)
            negated = Neg(product)
            rectified = Relu(negated)

            k = Transpose <perm = [0, 1, 3, 2]> (q)
            scores = MatMul(q, k)
            masked = Add(scores, mask)
            chances = Softmax(masked)
            mixed = MatMul(chances, q)

            halved = Cast <to = 10> (narrow)
            clipped = Tanh(halved)

            looped = Loop(turns, , carried) <body = body (int64 i, bool going, float[2] before)
                                                       => (bool still, float[2] after) {
                still = Identity(going)
                squared = Mul(before, before)
                after = Add(squared, one)
            }>

            looked_up = Gather(weights, ids)
            convolved = Conv <pads = [1, 1, 1, 1]> (picture, filters)

            half_product = MatMul(halves, half_weights)
            shifted = Add(half_product, halves)
        }""",
        weights=np.ones((16, 16), np.float32),
        half_weights=np.ones((16, 16), np.float16),
        filters=np.ones((8, 8, 3, 3), np.float32),
    )


def safe_inputs(**changed):
    """A number in `changed` fills that input."""
    shapes = {
        "chain": 8, "hidden": 8, "rows": (4, 16), "q": (1, 2, 8, 8), "mask": (1, 1, 1, 8),
        "narrow": 8, "carried": 2, "picture": (1, 8, 8, 8),
    }  # fmt: skip
    inputs = {name: np.full(shape, 0.5, np.float32) for name, shape in shapes.items()}
    inputs |= {"ids": np.array([0, 1]), "halves": np.ones((4, 16), np.float16)}
    for name, value in changed.items():
        inputs[name][...] = value
    return inputs


def half_precision():
    """An RMSNorm, and attention under a mask of -65504."""
    return parse(
        """
        halves (float16[2, 16] x, float16[1, 1, 4, 8] q, float16[1, 1, 8, 4] k, int64[1, 4] keep)
            => (float16[2, 16] y, float16[1, 1, 4, 8] mixed)
        <float two_ = {2}, float tiny_ = {0.001}, float one_ = {1}, float lowest_ = {-65504}>
        {
            two = Cast <to = 10> (two_)
            tiny = Cast <to = 10> (tiny_)
            square = Pow(x, two)
            mean = ReduceMean <axes = [-1]> (square)
            padded = Add(mean, tiny)
            root = Sqrt(padded)
            y = Div(x, root)

            one = Cast <to = 10> (one_)
            lowest = Cast <to = 10> (lowest_)
            kept = Cast <to = 10> (keep)
            dropped = Sub(one, kept)
            mask = Mul(dropped, lowest)
            scores = MatMul(q, k)
            masked = Add(scores, mask)
            chances = Softmax(masked)
            mixed = MatMul(chances, q)
        }"""
    )


def half_inputs(x=1.0):
    """Every score is -128, which takes a masked one past float16's range."""
    return {
        "x": np.full((2, 16), x, np.float16),
        "q": np.full((1, 1, 4, 8), 4, np.float16),
        "k": np.full((1, 1, 8, 4), -4, np.float16),
        "keep": np.array([[1, 1, 0, 0]]),
    }


def logarithm():
    return parse("net (float[n] x) => (float[n] y) { logged = Log(x)\n y = Sqrt(logged) }")


def vector(*values):
    return {"x": np.array(values, np.float32)}
