"""A small model with one of everything that the format stores."""

import hashlib

import ml_dtypes
import numpy as np

from gerund.compiler import compile_model
from gerund.format.gem import HEADER_START, MAGIC, PREAMBLE
from gerund.format.generated import gem_pb2
from gerund.graph import GraphBuilder


def branch(op_type):
    b = GraphBuilder(op_type)
    b.output("result", b.op(op_type, b.input("captured", np.float32, None)))
    return b.build()


def sample_model():
    b = GraphBuilder("sample", opset=21)
    x = b.input("x", np.float32, ["batch", 2])
    flip = b.input("flip", bool, [], default=True)
    total = b.variable("total", np.zeros(2, np.float32))
    weights = b.constant([[1, 2], [3, 4]], np.float32, name="weights")
    product = b.op("MatMul", b.snapshot(x, name="held"), weights, cut_info=[[1, 0], [0, 0]])
    leaky = b.op("LeakyRelu", product, alpha=0.5)
    low = b.op("Cast", b.constant(16, ml_dtypes.bfloat16), to=1)
    clipped = b.op("Clip", leaky, None, low)
    padded = b.op("Pad", clipped, np.array([0, 0, 0, 1]), mode="edge")
    branches = {"then_branch": branch("Neg"), "else_branch": branch("Abs")}
    b.output("y", b.op("If", flip, padded, captures=1, **branches))
    b.output("before", total)
    b.assign(total, b.op("Add", total, b.op("ReduceSum", x, np.array([0]), keepdims=0)))
    return compile_model(b.build(), shapes=[{"x": (2, 2)}])


def split(content):
    """A file's header message and its weights."""
    _, _, header_size, weights_size = PREAMBLE.unpack_from(content)
    header = gem_pb2.Model.FromString(content[HEADER_START : HEADER_START + header_size])
    return header, content[len(content) - weights_size :]


def seal(header, weights):
    """A file with a valid checksum around any header, laid out as the manual says."""
    preamble = PREAMBLE.pack(MAGIC, 1, len(header), len(weights))
    rest = header + bytes(-len(header) % 64) + weights
    return preamble + hashlib.sha256(preamble + rest).digest() + rest
