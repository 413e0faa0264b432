"""What the passes and fusions look for, each with its near misses. Each returns its last value."""

import math

import numpy as np

from gerund.graph.dtypes import ONNX_NUMBERS


def activation(s, x):
    kind = s.pick("erf", "tanh", "silu", "clip", "plain", "plain")
    other = s.near(x, s.op("Neg", x)) if s.chance(0.5) else x
    if kind == "plain":
        return s.op(s.pick("Relu", "Tanh", "Sigmoid", "Abs", "LeakyRelu", "HardSwish", "Gelu"), x)
    if kind == "clip":
        low, high = (s.constant(s.dtype(s.near(bound, -1.0))) for bound in (0, 6))
        return s.op("Clip", x, s.near(low, None), s.near(high, None))
    if kind == "silu":
        gate = s.op("Mul", other, s.number(1.702, -1, 0)) if s.chance(0.5) else other
        return s.either_way("Mul", x, s.op("Sigmoid", gate))
    if kind == "erf":
        curve = s.op(s.near("Erf", "Tanh"), s.op("Div", other, s.number(math.sqrt(2), 1.4, 2)))
    else:
        cube = s.op("Mul", s.op("Pow", other, s.number(3, 2)), s.number(0.044715, 0.05))
        curve = s.op("Tanh", s.op("Mul", s.op("Add", x, cube), s.number(0.7978845608, 0.7)))
    factors = [x, s.either_way(s.near("Add", "Sub"), curve, s.number(1, 2)), s.number(0.5, 0.4)]
    s.random.shuffle(factors)
    return s.either_way("Mul", s.op("Mul", *factors[:2]), factors[2])


def epilogue(s, x):
    seen = [x]
    for _ in range(s.pick(0, 1, 1, 2, 3)):
        if s.chance(0.4):
            x = activation(s, x)
        else:
            other = s.pick(*seen) if s.chance(0.2) else s.operand_for(x)
            x = s.either_way(s.pick("Add", "Add", "Mul", "Sub", "Max"), x, other)
        seen.append(x)
    return x


def elementwise(s):
    x = s.tensor(*(s.size() for _ in range(s.pick(0, 1, 2, 3, 4))), free=(0, 1))
    y = epilogue(s, activation(s, x))
    return s.op("Where", s.op("Less", x, s.operand_for(x)), y, x) if s.chance(0.4) else y


def factor(s, make, *shape):
    """An operand of that shape, perhaps by way of a transpose or a scaling."""
    if len(shape) > 1 and s.chance(0.3):
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        order = s.near(order, s.random.sample(order, len(order)))
        value = s.op("Transpose", make(*(shape[i] for i in np.argsort(order))), perm=order)
    else:
        value = make(*shape)
    return s.op(s.pick("Mul", "Div"), value, s.number(2, -0.5)) if s.chance(0.2) else value


def matmul(s):
    batch = s.pick((), (s.size(),), (2, s.size()))
    rows, depth, columns = s.size(), s.near(s.width(), 0, 1), s.near(s.width(), 1)
    left = s.near((*batch, rows, depth), (depth,))
    a = factor(s, lambda *shape: s.tensor(*shape, free=range(len(shape) - 1)), *left)
    right = s.near(s.pick((depth, columns), (*batch, depth, columns)), (depth,), (1, depth, 2))
    results = []
    for _ in range(s.pick(1, 1, 2, 3)):
        y = s.op("MatMul", a, factor(s, lambda *shape: s.weights(*shape, scale=0.3), *right))
        results.append(s.op("Add", y, s.weights(*s.shape(y)[-1:])) if s.chance(0.8) else y)
    for sibling in results[1:]:
        s.output(s.near(sibling, s.op("Add", sibling, results[0])) if s.chance(0.3) else sibling)
    return epilogue(s, results[0])


def gemm(s):
    batch, rows, depth, columns = s.size(), s.size(), s.width(), s.width()
    x = s.tensor(batch, rows, depth, free=(0, 1))
    a, turn_a, turn_b = s.op("Reshape", x, s.ints(-1, depth)), s.near(0, 1), s.pick(0, 1)
    a = s.op("Transpose", a) if turn_a else a
    b = factor(s, s.weights, *(depth, columns)[:: -1 if turn_b else 1])
    bias = s.weights(*s.near((columns,), (), (1, columns), (batch * rows, 1)))
    settings = {"alpha": s.near(1.0, 0.5), "beta": s.near(1.0, 0.0, 2.0)}
    y = s.op("Gemm", a, b, s.near(bias, None), transA=turn_a, transB=turn_b, **settings)
    parts = s.near(("0", "1", columns), ("1", "0", columns), (columns, "0", "1"))
    return epilogue(s, s.op("Reshape", y, s.sizes(x, *parts), allowzero=1))


def integer_matmul(s):
    depth, columns, kind = s.width(), s.width(), s.pick(np.int8, np.uint8)
    s.dtype = np.float32
    a, scale, zero = s.node(
        "DynamicQuantizeLinear", s.tensor(2, s.size() or 1, depth, free=(1,)), outputs=3
    )
    b, b_zero = (
        s.constant(s.numbers.integers(0, 256, shape).astype(kind))
        for shape in ((depth, columns), s.pick((), (columns,)))
    )
    y = s.op("Cast", s.op("MatMulInteger", a, b, s.near(zero, None), s.near(b_zero, None)), to=1)
    scales = s.op("Mul", scale, s.weights(*s.pick((), (columns,)), scale=0.01))
    return epilogue(s, s.op("Mul", y, scales))


def normalization(s):
    x = s.tensor(s.size(), s.pick(3, 5), s.pick(8, 19, 40), free=(0, 1))
    x = s.op("Add", x, s.operand_for(x)) if s.chance(0.5) else x
    axes = s.pick([-1], [-1], [-2, -1])
    if s.chance(0.3):
        shape = s.shape(x)[axes[0] :]
        scale, bias = s.weights(*shape), s.near(s.weights(*shape), None)
        return epilogue(s, s.op("LayerNormalization", x, scale, bias, axis=axes[0], epsilon=0.01))

    def mean(value):
        return s.op("ReduceMean", value, s.ints(*s.near(axes, [-2], [-1], [0, -1])))

    centred = s.op(s.near("Sub", "Add"), x, mean(x)) if s.chance(0.7) else x
    square = (
        s.op("Pow", centred, s.number(2, 4)) if s.chance(0.6) else s.op("Mul", centred, centred)
    )
    variance = s.either_way("Add", mean(square), s.number(0.01, 1))
    dividend = s.near(centred, x)
    match s.pick("divide", "divide", "reciprocal", "one over", "power"):
        case "divide":
            return epilogue(s, s.op(s.near("Div", "Mul"), dividend, s.op("Sqrt", variance)))
        case "reciprocal":
            inverse = s.op("Reciprocal", s.op("Sqrt", variance))
        case "one over":
            inverse = s.op("Div", s.number(1, 2), s.op("Sqrt", variance))
        case _:
            inverse = s.op("Pow", variance, s.number(-0.5, 0.5, -1))
    return epilogue(s, s.either_way("Mul", dividend, inverse))


def heads(s, batch, length, count, width, group=1):
    """[batch, count * group, length, width], from the layout of a projection."""
    x = s.tensor(batch, length, count * width, free=(0, 1))
    x = s.op("Reshape", x, s.sizes(x, "0", "1", count, width), allowzero=1)
    x = s.op("Transpose", x, perm=[0, 2, 1, 3])
    if group == 1:
        return x
    # Repeating on axis 1 gives the same shape in the end, with the heads in another order.
    axis = s.near(2, 1)
    wide = s.op("Unsqueeze", x, s.ints(axis))
    wide = s.op("Expand", wide, s.ints(*(group if i == axis else 1 for i in range(5))))
    return s.op("Reshape", wide, s.sizes(x, "0", count * group, "2", width), allowzero=1)


def attention(s):
    batch, rows, keys = s.pick(1, 2, s.size()), s.size(), s.size()
    count, group, width = s.pick(1, 2), s.pick(1, 1, 2), s.pick(4, 8, 19)
    shared = s.near(batch, 1)
    q = heads(s, batch, rows, count * group, width)
    k = s.op("Transpose", heads(s, shared, keys, count, width, group), perm=[0, 1, 3, 2])
    v = heads(s, shared, keys, count, s.near(width, 5), group)
    if s.chance(0.4):
        q, k = (s.op("Mul", x, s.number(0.5, -0.5)) for x in (q, k))
    scores = s.op("MatMul", q, k)
    scores = s.op("Div", scores, s.number(3, -2)) if s.chance(0.6) else scores
    shape = s.pick((batch, 1, 1, keys), (rows, keys), (batch, 1, rows, keys), (1, rows, 1))
    allowed = s.input(s.numbers.random(shape) < 0.7)
    hidden = s.number(-np.inf, -1e9, 0.0)
    match s.pick("none", "add", "where"):
        case "add":
            scores = s.either_way("Add", scores, s.op("Where", allowed, s.number(0), hidden))
        case "where":
            scores = s.op("Where", allowed, scores, hidden)
    weights = s.op(s.near("Softmax", "LogSoftmax", "Softmax"), scores, axis=s.near(-1, 3, 2, 1))
    if s.chance(0.5):
        weights = s.op("Where", s.op("IsNaN", weights), s.number(0, 1), weights)
    y = s.op("MatMul", weights, v)
    return s.op("Transpose", y, perm=s.near([0, 2, 1, 3], [0, 1, 3, 2], [2, 0, 1, 3]))


def convolve(s, x):
    channels, rank = s.shape(x)[1], len(s.shape(x)) - 2
    if s.chance(0.25):
        before, after = ([0, s.near(0, 1), *(s.pick(0, 1, 2) for _ in range(rank))] for _ in "ab")
        fill = s.constant(s.dtype(s.near(0, 1)))
        x = s.op("Pad", x, s.ints(*before, *after), fill, mode=s.near("constant", "edge"))
        channels = s.shape(x)[1]
    group = s.pick(1, 1, 1, channels, 2 - channels % 2)
    made, kernel = (
        group * s.pick(1, 2, 3, *(n // min(group, n) for n in (8, 48))),
        [s.pick(1, 3, 3, 2)] * rank,
    )
    settings = {"group": group, "strides": [s.pick(1, 1, 2)] * rank}
    settings["dilations"] = [s.near(1, 2)] * rank
    settings |= s.near({"pads": [kernel[0] // 2] * 2 * rank}, {"auto_pad": "SAME_UPPER"}, {})
    op_type = s.near("Conv", "ConvTranspose")
    sizes = (made, channels // group) if op_type == "Conv" else (channels, made // group)
    w = s.weights(*sizes, *kernel, scale=0.3)
    y = s.op(op_type, x, w, s.pick(None, s.weights(made)), **settings)
    if s.chance(0.5):
        variance = s.constant(np.abs(s.draw(made)) + 0.5)
        y = s.op("BatchNormalization", y, *(s.weights(made) for _ in range(3)), variance)
    return epilogue(s, y) if s.chance(0.6) else y


def between_convolutions(s, x):
    rank = len(s.shape(x))
    window = {"kernel_shape": [2] * (rank - 2), "pads": [s.pick(0, 1)] * 2 * (rank - 2)}
    axis = s.random.randrange(rank)
    return s.pick(
        lambda: s.op(s.pick("MaxPool", "AveragePool"), x, **window),
        lambda: s.op("Mul", x, s.op("Sigmoid", s.op("GlobalAveragePool", x))),
        lambda: s.op("Concat", x, s.op("Relu", x), axis=axis),
        lambda: s.op("Slice", x, s.ints(1), s.ints(99), s.ints(axis), s.ints(s.pick(1, 2))),
        lambda: s.op("Transpose", x, perm=s.random.sample(range(rank), rank)),
        lambda: s.op("ReduceMean", x, s.ints(axis)),
        lambda: s.op("Softmax", x, axis=axis),
        lambda: s.op("Reshape", x, s.ints(0, 0, -1)),
        lambda: s.op("Resize", x, None, s.constant(np.float32([1, 1, *[2] * (rank - 2)]))),
    )()


def convolution(s):
    spatial = [s.pick(5, 8, 13, 22) for _ in range(s.near(2, 1))]
    x = s.tensor(s.near(s.pick(1, 2), 0), s.pick(1, 3, 8, 20, 32, 64), *spatial, free=(0, 2, 3))
    x = convolve(s, x)
    for _ in range(s.pick(0, 1, 2)):
        x = s.pick(between_convolutions, between_convolutions, convolve)(s, x)
    return x


def rearrange(s, x):
    rank = len(s.shape(x))
    axes = list(map(str, range(rank)))
    shuffled, axis = s.random.sample(axes, rank), s.random.randint(0, rank)
    ones = [i for i, size in enumerate(s.shape(x)) if size == 1]
    return s.pick(
        lambda: s.op("Transpose", x, perm=list(map(int, s.near(shuffled, axes)))),
        lambda: s.op("Transpose", x),
        lambda: s.op("Unsqueeze", x, s.ints(axis)),
        lambda: s.op("Squeeze", x, s.ints(s.pick(*ones))) if ones else x,
        lambda: s.op("Flatten", x, axis=axis),
        lambda: s.op("Reshape", x, s.sizes(x, *s.pick(axes, shuffled), 1), allowzero=s.pick(0, 1)),
        lambda: s.op("Reshape", x, s.sizes(x, *axes[:axis], -1)),
        lambda: s.op("Reshape", x, s.op("Unsqueeze", s.op("Size", x), s.ints(0))),
        lambda: s.op("Expand", x, s.sizes(x, *s.pick([1], [2], []), *axes or [1])),
        lambda: s.op("Concat", *[x] * s.pick(1, 2), axis=-1) if rank else x,
        lambda: s.op("Dropout", x),
        lambda: s.op("Sub", s.op("Tanh", x), s.op(s.near("Tanh", "Sin"), x)),
        lambda: s.op("Add", x, s.op("Cast", s.op("Size", x), to=ONNX_NUMBERS[x.dtype])),
    )()


def movement(s):
    x = s.tensor(*(s.size() for _ in range(s.pick(1, 2, 3))), free=s.pick((0,), (0, 1, 2)))
    for _ in range(s.pick(2, 3, 5)):
        x = rearrange(s, x)
    return x


def casts(s):
    """The numbers stay in every type's range, where ONNX defines each result."""
    x = s.input(np.abs(s.draw((s.size(), 9), 20)).clip(0, 120), free=(0,))
    for _ in range(s.pick(2, 3, 4)):
        x = s.op("Cast", x, to=s.pick(1, 1, 2, 3, 6, 7, 9, 11))
    return x


PATTERNS = (
    attention, casts, convolution, elementwise, gemm, integer_matmul, matmul, movement,
    normalization,
)  # fmt: skip
