"""Random stacks of layers whose sizes each request chooses, and the sizes that kernels turn on.

A text model takes `[n, m, width]` and an image model `[n, channels, h, w]`. A layer keeps the rank
and the magnitude of its input, so any may follow any other of its kind.
"""

import random

import numpy as np

from gerund.drivers.cpu.kernels.matmul.microkernel import panel_width
from gerund.drivers.cpu.machine import Machine
from gerund.graph import GraphBuilder
from gerund.ops import infer_node

# Each side of: vectors of 4, 8 and 16 lanes; register tiles of 6 rows; attention's 2 queries and
# its strips of 24; transposes' squares of 32; Strassen's 48 rows; blocks of 96 rows.
LENGTHS = (2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 24, 25, 31, 32, 33, 47, 48, 49, 64, 96, 97)
# Each side of Winograd's tiles of 2 and 4 outputs, and of a window that just fits.
SIDES = (2, 3, 4, 5, 7, 8, 9, 12, 13, 17)
WIDTHS = (1, 3, 8, 15, 16, 17, 33, 72)
CHANNELS = (1, 3, 8, 16, 19, 32)
_END = 1 << 40


class Stack:
    """A graph under construction. `seed` is a list of integers."""

    def __init__(self, seed, dtype):
        self.random, self.numbers = random.Random(str(seed)), np.random.default_rng(seed)
        self.builder = GraphBuilder(opset=21)
        self.dtype = np.dtype(dtype)
        self.inputs = []
        self._outputs = 0

    def pick(self, *options):
        return self.random.choice(options)

    def input(self, *shape, dtype=None):
        value = self.builder.input(f"x{len(self.inputs)}", dtype or self.dtype, shape)
        self.inputs.append((value.name, value.dtype, shape))
        return value

    def output(self, value):
        self.builder.output(f"y{self._outputs}", value)
        self._outputs += 1

    def constant(self, array, dtype=None):
        return self.builder.constant(array, dtype or self.dtype)

    def weights(self, *shape, inputs=1):
        return self.constant(self.numbers.standard_normal(shape) / inputs**0.5)

    def ints(self, *numbers):
        return self.constant(numbers, np.int64)

    def node(self, op_type, *inputs, outputs=1, opset=None, domain="", **attrs):
        node = self.builder.node(
            op_type, inputs, attrs, outputs=outputs, opset=opset, domain=domain
        )
        infer_node(node)
        return node.outputs

    def op(self, op_type, *inputs, **attrs):
        return self.node(op_type, *inputs, **attrs)[0]

    def size(self, x, axis):
        return self.op("Shape", x, start=axis, end=axis + 1)

    def cast(self, x, dtype=None):
        return self.op("Cast", x, to={"f": 1, "e": 10}[np.dtype(dtype or self.dtype).char])

    def feed(self, sizes):
        """Integers are valid indices into an axis of size `m`, if that has any."""
        arrays = {}
        for name, dtype, declared in self.inputs:
            shape = [sizes.get(size, size) for size in declared]
            if dtype.kind == "f":
                arrays[name] = np.asarray(self.numbers.standard_normal(shape), dtype)
            else:
                arrays[name] = self.numbers.integers(-sizes["m"], max(sizes["m"], 1), shape, dtype)
        return arrays

    def requests(self, count):
        """Sizes by name, in an order that grows, shrinks, empties and comes back to the first."""
        pick = self.pick
        chosen = [(1, 1, 1, 1), (0, 5, 5, 5), (2, 0, 0, 4), (1, 2, 1, 9), (3, 101, 21, 19)]
        while len(chosen) < count:
            chosen.append((pick(1, 1, 2, 3), pick(*LENGTHS), pick(*SIDES), pick(*SIDES)))
        self.random.shuffle(chosen)
        for n, m, h, w in [*chosen, chosen[0]]:
            others = {"k": pick(0, 1, *LENGTHS), "n or 1": pick(n, 1), "m or 1": pick(m, 1)}
            yield {"n": n, "m": m, "h": h, "w": w, **others}


def _finish(s, x, along):
    """What a kernel may take on as its epilogue. `along` is the shape of a bias."""
    if s.pick(True, False):
        x = s.op("Add", x, s.weights(*along))
    return s.op(activation, x) if (activation := s.pick(None, None, "Relu", "Tanh")) else x


# The layers of text models.


def dense(s, x):
    depth, columns = x.shape[2], s.pick(*WIDTHS)
    return _finish(s, s.op("MatMul", x, s.weights(depth, columns, inputs=depth)), [columns])


def large_dense(s, x):
    # Strassen's product is chosen by the number of panels, whose width follows the vectors'.
    depth, columns = x.shape[2], 24 * panel_width(Machine.host()) + s.pick(0, 19)
    y = s.op("MatMul", x, s.weights(depth, columns, inputs=depth))
    s.output(y)
    return s.op("Slice", y, s.ints(-19), s.ints(_END), s.ints(2))


def sibling_products(s, x):
    depth, columns = x.shape[2], s.pick(*WIDTHS)
    a, b = (s.op("MatMul", x, s.weights(depth, columns, inputs=depth)) for _ in range(2))
    return s.op("Sub", a, b)


def product_of_inputs(s, x):
    other = s.input(s.pick("n", "n or 1"), "k", x.shape[2])
    scores = s.op("MatMul", x, s.op("Transpose", other, perm=[0, 2, 1]))
    s.output(scores)
    return s.op("Mul", s.op("MatMul", scores, other), s.constant(1 / (20 * x.shape[2])))


def quantised_dense(s, x):
    depth, columns = x.shape[2], s.pick(*WIDTHS)
    rows, scale, zero = s.node("DynamicQuantizeLinear", s.cast(x, np.float32), outputs=3)
    weights = s.constant(s.numbers.integers(-127, 128, (depth, columns)), np.int8)
    sums = s.cast(s.op("MatMulInteger", rows, weights, zero), np.float32)
    return s.cast(s.op("Mul", sums, s.op("Mul", scale, s.constant(0.01 / depth**0.5, np.float32))))


def quantised_image(s, x):
    """Scales are powers of two, so that floats round as the integers do."""

    def rounded(value):
        grid = s.constant(1 / 32, np.float32), s.constant(s.pick(100, 128), np.uint8)
        return s.op("DequantizeLinear", s.op("QuantizeLinear", value, *grid), *grid)

    def convolved(value, filters, channels, side, **attrs):
        steps = s.constant(s.numbers.integers(-60, 61, (filters, channels, side, side)), np.int8)
        weights = s.op("DequantizeLinear", steps, s.constant(1 / 512, np.float32))
        return rounded(s.op("Conv", value, weights, pads=[side // 2] * 4, **attrs))

    y = convolved(rounded(s.cast(s.input("n", 3, "h", "w"), np.float32)), 64, 3, 3)
    y = rounded(s.op("Add", y, convolved(y, 64, 64, 3)))
    y = convolved(convolved(y, 64, 1, 3, group=64, strides=[2, 1]), s.pick(*WIDTHS), 64, 1)
    s.output(rounded(s.op("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4)))
    return x


def few_bit_dense(s, x):
    depth, columns, block = x.shape[2], s.pick(*WIDTHS), s.pick(16, 32, 64)
    blocks = -(-depth // block)
    weights = s.constant(s.numbers.integers(0, 256, (columns, blocks, block // 2)), np.uint8)
    scales = s.weights(columns, blocks, inputs=20 * depth)
    sizes = {"K": depth, "N": columns, "block_size": block, "accuracy_level": s.pick(0, 4)}
    y = s.op("MatMulNBits", x, weights, scales, domain="com.microsoft", opset=1, **sizes)
    return _finish(s, y, [columns])


def _heads_first(s, x, heads):
    split = s.op("Reshape", x, s.ints(0, 0, heads, x.shape[2] // heads))
    return s.op("Transpose", split, perm=[0, 2, 1, 3])


def _heads_merged(s, x):
    merged = s.op("Transpose", x, perm=[0, 2, 1, 3])
    return s.op("Reshape", merged, s.ints(0, 0, x.shape[1] * x.shape[3]))


def attention(s, x):
    heads = next(count for count in (s.pick(2, 4), 3, 1) if x.shape[2] % count == 0)
    memory = s.input("n", "k", x.shape[2])
    keys = s.op("Transpose", _heads_first(s, memory, heads), perm=[0, 1, 3, 2])
    scores = s.op("MatMul", _heads_first(s, x, heads), keys)
    scores = s.op("Mul", scores, s.constant(keys.shape[2] ** -0.5))
    if s.pick(True, False):
        scores = s.op("Add", scores, s.input("n or 1", 1, 1, "k"))
    weights = s.op("Softmax", scores, axis=-1)
    return _heads_merged(s, s.op("MatMul", weights, _heads_first(s, memory, heads)))


def cached_attention(s, x):
    """As exporters write a decoder: the new keys and values go on the end of their pasts."""
    heads = next(count for count in (s.pick(2, 4), 3, 1) if x.shape[2] % count == 0)
    depth, joined = x.shape[2] // heads, []
    for source in (s.op("Neg", x), s.op("Tanh", x)):
        new = _heads_first(s, source, heads)
        joined.append(s.op("Concat", s.input("n", heads, "k", depth), new, axis=2))
        s.output(joined[-1])
    keys = s.op("Transpose", joined[0], perm=[0, 1, 3, 2])
    scores = s.op("Mul", s.op("MatMul", _heads_first(s, x, heads), keys), s.constant(depth**-0.5))
    return _heads_merged(s, s.op("MatMul", s.op("Softmax", scores, axis=-1), joined[1]))


def rotary(s, x):
    doubled, width = s.op("Concat", x, s.op("Neg", x), axis=2), x.shape[2]
    pairs = s.pick(width, (width + 1) // 2)
    cos, sin = (s.input("n", "m", pairs) for _ in range(2))
    attrs = {"num_heads": 1, "interleaved": s.pick(0, 1), "rotary_embedding_dim": 2 * pairs}
    return s.op("RotaryEmbedding", doubled, cos, sin, opset=23, **attrs)


def top_k(s, x):
    count = s.op("Div", s.op("Add", s.size(x, 1), s.ints(1)), s.ints(s.pick(2, 5)))
    for k, axis in ((count, 1), (s.ints(s.pick(1, 3)), 2)):
        for result in s.node("TopK", x, k, outputs=2, axis=axis, largest=s.pick(0, 1)):
            s.output(result)
    return s.op("Abs", x)


def predictors(s, x):
    """The classical models, on each position's features."""
    width, targets = x.shape[2], s.pick(1, 3, 9)
    rows = s.op("Flatten", s.cast(x, np.float32), axis=2)

    def numbers(count):
        return (s.numbers.standard_normal(count) / width**0.5).tolist()

    def predict(op_type, **attrs):
        s.output(s.op(op_type, rows, opset=3, domain="ai.onnx.ml", **attrs))

    predict("LinearRegressor", targets=targets, coefficients=numbers(targets * width))
    predict(
        "SVMRegressor", kernel_type="RBF", kernel_params=[1 / width, 0.0, 3.0], n_supports=19,
        support_vectors=numbers(19 * width), coefficients=numbers(19), rho=[0.5],
    )  # fmt: skip
    # Each tree is one test and two leaves.
    trees = s.pick(1, 7, 20)
    predict(
        "TreeEnsembleRegressor", n_targets=targets,
        nodes_treeids=np.repeat(range(trees), 3).tolist(), nodes_nodeids=[0, 1, 2] * trees,
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"] * trees, nodes_values=numbers(3 * trees),
        nodes_featureids=s.numbers.integers(width, size=3 * trees).tolist(),
        nodes_truenodeids=[1, 0, 0] * trees, nodes_falsenodeids=[2, 0, 0] * trees,
        target_treeids=np.repeat(range(trees), 2).tolist(), target_nodeids=[1, 2] * trees,
        target_ids=s.numbers.integers(targets, size=2 * trees).tolist(),
        target_weights=numbers(2 * trees),
    )  # fmt: skip
    return s.op("Abs", x)


def broadcast(s, x):
    sizes = [s.pick("n", "n or 1", 1), s.pick("m or 1", 1), s.pick(x.shape[2], 1)]
    other = s.input(*sizes[s.pick(0, 0, 1, 2, 3) :])
    return s.op(s.pick("Add", "Mul", "Max"), *s.pick((x, other), (other, x)))


def layer_norm(s, x):
    width = x.shape[2]
    return s.op("LayerNormalization", x, s.weights(width), s.weights(width), epsilon=0.1)


def softmax(s, x):
    op_type = s.pick("Softmax", "LogSoftmax")
    return s.op("Sub", s.op(op_type, x, axis=1), s.op(op_type, x, axis=-1))


def reduce(s, x):
    axes = s.ints(*s.pick([0], [1], [2], [0, 2], [1, 2]))
    s.output(s.op(s.pick("ReduceSum", "ReduceMax", "ReduceL2"), x, axes, keepdims=s.pick(0, 1)))
    return s.op("Sub", x, s.op("ReduceMean", x, axes))


def scan(s, x):
    s.output(s.op("ArgMax", x, axis=s.pick(1, 2), keepdims=s.pick(0, 1)))
    axis = s.constant(s.pick(0, 1, 2), np.int64)
    return s.op("Mul", s.op("CumSum", x, axis, reverse=s.pick(0, 1)), s.constant(0.2))


def gather(s, x):
    s.output(s.op("Gather", x, s.input("k", dtype=np.int64), axis=1))
    s.output(s.op("GatherND", x, s.input("n", "k", 1, dtype=np.int64), batch_dims=1))
    return s.op("GatherElements", x, s.input("n", "m", x.shape[2], dtype=np.int64), axis=1)


def transpose(s, x):
    order = s.pick([0, 2, 1], [2, 1, 0], [1, 0, 2], [1, 2, 0])
    turned = s.op("Transpose", x, perm=order)
    s.output(turned)
    return s.op("Transpose", s.op("Neg", turned), perm=np.argsort(order).tolist())


def rotate(s, x):
    """Cuts the length where the request's sizes say, and swaps the parts."""
    cut = s.op("Div", s.op("Add", s.size(x, 1), s.size(x, 0)), s.ints(s.pick(2, 3)))
    front = s.op("Slice", x, s.ints(0), cut, s.ints(1))
    back = s.op("Slice", x, cut, s.ints(_END), s.ints(1))
    s.output(s.op("Slice", x, cut, s.ints(-_END), s.ints(1), s.ints(s.pick(-1, -2))))
    return s.op("Concat", back, front, axis=1)


def fold(s, x):
    """Goes through a matrix whose shape is computed, as exporters write it."""
    rows = s.op("Mul", s.size(x, 0), s.size(x, 1))
    matrix = s.op("Reshape", x, s.op("Concat", rows, s.ints(x.shape[2]), axis=0), allowzero=1)
    weights = s.weights(x.shape[2], x.shape[2], inputs=x.shape[2])
    product = s.op("Gemm", matrix, weights, s.weights(x.shape[2]), transB=s.pick(0, 1))
    sizes = s.op("Concat", s.size(x, 0), s.size(x, 1), s.ints(x.shape[2]), axis=0)
    unfolded = s.op("Reshape", product, sizes, allowzero=1)
    unfolded.shape = x.shape
    return unfolded


def positions(s, x):
    """Tensors that depend on sizes alone: positions, a causal mask and a scale."""
    length, one = s.size(x, 1), s.constant(1, np.int64)
    steps = s.op("Range", s.constant(0, np.int64), s.op("Squeeze", length), one)
    square = s.op("Expand", s.constant(0.1), s.op("Concat", length, length, axis=0))
    mixed = s.op("MatMul", s.op("Trilu", square, upper=s.pick(0, 1)), x)
    share = s.op("Div", s.cast(s.op("Unsqueeze", steps, s.ints(1))), s.cast(length))
    return s.op("Add", mixed, share)


def pad(s, x):
    before, after = s.pick(0, 1, 3), s.op("Mod", s.size(x, 1), s.ints(4))
    amounts = s.op("Concat", s.ints(0, before, 0, 0), after, s.ints(s.pick(0, 2)), axis=0)
    s.output(s.op("Pad", x, amounts, mode=s.pick("constant", "edge", "reflect", "wrap")))
    s.output(s.op("Tile", x, s.op("Concat", s.ints(1), s.size(x, 0), s.ints(2), axis=0)))
    return s.op("Trilu", x, s.op("Squeeze", after), upper=s.pick(0, 1))


def data_dependent(s, x):
    """A shape that depends on data ends a segment, so tensors cross from one plan to another."""
    keep = s.op("Greater", s.input("m"), s.constant(0))
    s.output(s.op("Neg", s.op("Compress", x, keep, axis=1)))
    return s.op("Abs", x)


def line_convolution(s, x):
    channels_first = s.op("Transpose", x, perm=[0, 2, 1])
    taps, dilation, filters = s.pick(3, 5, 7), s.pick(1, 1, 3), s.pick(*CHANNELS)
    weights = s.weights(filters, x.shape[2], taps, inputs=taps * x.shape[2])
    y = s.op("Conv", channels_first, weights, dilations=[dilation], pads=[taps // 2 * dilation] * 2)
    return s.op("Transpose", y, perm=[0, 2, 1])


def long_convolution(s, x):
    taps, filters = s.pick(16, 33), s.pick(1, 3, 8, 19)
    weights = s.weights(filters, x.shape[2], taps, inputs=taps * x.shape[2])
    channels_first = s.op("Transpose", x, perm=[0, 2, 1])
    y = s.op("Conv", channels_first, weights, strides=[s.pick(1, 2, 5)], pads=[taps // 2] * 2)
    s.output(_finish(s, y, [filters, 1]))
    return x


def spectra(s, x):
    length = s.pick(6, 8, 20)
    signals = s.op("Pad", s.op("Flatten", x), s.ints(0, length, 0, 0))
    s.output(s.op("STFT", signals, s.constant(s.pick(3, 50), np.int64), s.weights(length)))
    return s.op("ReduceMean", s.op("DFT", s.op("Unsqueeze", x, s.ints(3))), s.ints(3), keepdims=0)


def recurrent(s, x):
    op_type, gates = s.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    # Threads share each step of the largest.
    depth, size, directions = x.shape[2], s.pick(*WIDTHS, 150), s.pick(1, 2)
    weights = [s.weights(directions, gates * size, n, inputs=2 * n) for n in (depth, size)]
    history, hidden = s.node(
        op_type,
        x,
        *weights,
        s.weights(directions, 2 * gates * size),
        outputs=2,
        hidden_size=size,
        layout=1,
        direction=s.pick("forward", "reverse") if directions == 1 else "bidirectional",
    )
    s.output(hidden)
    return s.op("ReduceSum", history, s.ints(2), keepdims=0)


# The layers of image models.


def _convolve(s, x, filters, side, group=1, **attrs):
    depth = x.shape[1] // group
    weights = s.weights(filters, depth, side, side, inputs=depth * side * side)
    y = s.op("Conv", x, weights, s.weights(filters), group=group, pads=[side // 2] * 4, **attrs)
    return _finish(s, y, [filters, 1, 1])


def pointwise(s, x):
    return _convolve(s, x, s.pick(*CHANNELS[2:]), 1)


def strided(s, x):
    return _convolve(s, x, s.pick(*CHANNELS), s.pick(1, 3), strides=[s.pick(1, 2), s.pick(2, 3)])


def residual(s, x):
    return s.op("Add", _convolve(s, x, x.shape[1], 3), x)


def depthwise(s, x):
    return _convolve(s, x, x.shape[1], s.pick(3, 5), x.shape[1], strides=[s.pick(1, 2)] * 2)


def narrow(s, x):
    return _convolve(s, x, s.pick(1, 3, 4), 3)


def transposed(s, x):
    side, filters = s.pick(2, 3), s.pick(*CHANNELS)
    weights = s.weights(x.shape[1], filters, side, side, inputs=x.shape[1])
    return s.op("ConvTranspose", x, weights, strides=[s.pick(1, 2), 2])


def pool(s, x):
    window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [s.pick(1, 2)] * 2}
    peaks = s.op("MaxPool", x, **window)
    means = s.op("AveragePool", x, count_include_pad=s.pick(0, 1), **window)
    return s.op("Sub", peaks, s.op("Mul", means, s.op("GlobalAveragePool", x)))


def normalise(s, x):
    channels = x.shape[1]
    y = s.op("LRN", x, size=s.pick(3, 5), alpha=0.5)
    return s.op("InstanceNormalization", y, s.weights(channels), s.weights(channels), epsilon=0.1)


def resize(s, x):
    scales = s.constant([1, 1, s.pick(1, 2), s.pick(1.5, 2)], np.float32)
    return s.op("Resize", x, None, scales, mode=s.pick("nearest", "linear"))


def shuffle(s, x):
    both, channels = s.op("Concat", x, s.op("Neg", x), axis=1), x.shape[1]

    def with_channels(value, *sizes):
        shape = s.op("Concat", s.size(x, 0), s.ints(*sizes), s.op("Shape", x, start=2), axis=0)
        reshaped = s.op("Reshape", value, shape, allowzero=1)
        # Only the compiler follows shape arithmetic, and the next layer needs the channels.
        reshaped.shape = (x.shape[0], *sizes, *x.shape[2:])
        return reshaped

    dealt = s.op("Transpose", with_channels(both, 2, channels), perm=[0, 2, 1, 3, 4])
    # Lowering keeps the channels last only on the way to another convolution.
    return pointwise(s, with_channels(dealt, 2 * channels))


# These come first or not at all: their results jump at a rounding error, or they need the
# model's own input.
OPENING = (
    large_dense,
    quantised_dense,
    quantised_image,
    few_bit_dense,
    scan,
    gather,
    top_k,
    predictors,
    cached_attention,
    rotary,
    recurrent,
    long_convolution,
    spectra,
)
TEXT = (
    dense, sibling_products, product_of_inputs, attention, broadcast, layer_norm, softmax, reduce,
    transpose, rotate, fold, positions, pad, data_dependent, line_convolution,
)  # fmt: skip
IMAGE = (
    pointwise, strided, residual, depthwise, narrow, transposed, pool, normalise, resize, shuffle,
)  # fmt: skip
LAYERS = (*OPENING, *TEXT, *IMAGE)


def random_stack(first, seed, dtype=np.float32, more=1):
    """A model with the layer `first`, and `more` of its kind after it."""
    s = Stack(seed, dtype)
    if first in IMAGE:
        # Only a convolution's result lies channels last, as the other image kernels need it.
        channels = s.pick(16, 32) if first in (residual, narrow) else s.pick(*CHANNELS[1:])
        x = s.op("Conv", s.input("n", 3, "h", "w"), s.weights(channels, 3, 1, 1, inputs=3))
    else:
        x = s.input("n", "m", s.pick(256, 272) if first is large_dense else s.pick(*WIDTHS[1:]))
    for layer in (first, *s.random.choices(IMAGE if first in IMAGE else TEXT, k=more)):
        x = layer(s, x)
    s.output(x)
    return s
