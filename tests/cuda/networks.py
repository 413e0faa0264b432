"""Networks with the architecture of MiniLM and ResNet-50 and random weights, at any size."""

import math

import numpy as np

from gerund.graph import GraphBuilder


class _Weighted(GraphBuilder):
    def __init__(self, dtype):
        super().__init__(opset=18)
        self.dtype, self._rng = np.dtype(dtype), np.random.default_rng(0)

    def random(self, *shape, scale=0.1, mean=0.0):
        return (mean + scale * self._rng.uniform(-1, 1, shape)).astype(self.dtype)

    def number(self, value):
        return np.array(value, self.dtype)

    def linear(self, x, inputs, outputs):
        weights = self.random(inputs, outputs, scale=math.sqrt(3 / inputs))
        return self.op("Add", self.op("MatMul", x, weights), self.random(outputs))


def encoder(dtype, *, layers=6, width=384, heads=12, vocabulary=30522):
    """The defaults are MiniLM's."""
    b = _Weighted(dtype)
    ids, mask = (b.input(name, np.int64, ("batch", "tokens")) for name in ("ids", "mask"))

    def normalised(x, y):
        gain, shift = b.random(width, mean=1), b.random(width)
        return b.op("LayerNormalization", b.op("Add", x, y), gain, shift, epsilon=1e-12)

    def split(x, *order):
        shape = np.array([0, 0, heads, width // heads])
        return b.op("Transpose", b.op("Reshape", b.linear(x, width, width), shape), perm=order)

    positions = b.op("Slice", b.random(512, width), np.array([0]), b.op("Shape", ids, start=1))
    x = normalised(b.op("Gather", b.random(vocabulary, width, scale=1), ids), positions)
    is_token = b.op("Cast", b.op("Unsqueeze", mask, np.array([1, 2])), to=9)
    penalty = b.op("Where", is_token, b.number(0), b.number(-np.inf))
    for _ in range(layers):
        scores = b.op("MatMul", split(x, 0, 2, 1, 3), split(x, 0, 2, 3, 1))
        scores = b.op("Add", b.op("Div", scores, b.number(math.sqrt(width // heads))), penalty)
        mixed = b.op("MatMul", b.op("Softmax", scores), split(x, 0, 2, 1, 3))
        mixed = b.op("Transpose", mixed, perm=(0, 2, 1, 3))
        x = normalised(b.linear(b.op("Reshape", mixed, np.array([0, 0, width])), width, width), x)
        h = b.linear(x, width, 4 * width)
        gate = b.op("Add", b.op("Erf", b.op("Div", h, b.number(math.sqrt(2)))), b.number(1))
        h = b.op("Mul", b.op("Mul", h, gate), b.number(0.5))
        x = normalised(b.linear(h, 4 * width, width), x)
    b.output("y", x)
    return b.build()


def tokens(batch, length, vocabulary=30522):
    ids = np.random.default_rng(length).integers(0, vocabulary, (batch, length))
    lengths = length - np.arange(batch)[:, None] % length
    return {"ids": ids, "mask": (np.arange(length) < lengths).astype(np.int64)}


def resnet(dtype, *, blocks=(3, 4, 6, 3), width=64, classes=1000):
    """The defaults are ResNet-50's."""
    b = _Weighted(dtype)

    def conv(x, inputs, outputs, size, stride=1, gain=1.0):
        weights = b.random(outputs, inputs, size, size, scale=math.sqrt(6 / inputs) / size)
        x = b.op("Conv", x, weights, strides=[stride] * 2, pads=[size // 2] * 4)
        statistics = (b.random(outputs, mean=mean) for mean in (gain, 0, 0, 1))
        return b.op("BatchNormalization", x, *statistics)

    x = b.op("Relu", conv(b.input("image", dtype, ("batch", 3, "height", "width")), 3, width, 7, 2))
    x, channels = b.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), width
    for stage, count in enumerate(blocks):
        for block in range(count):
            inner, stride = width << stage, 2 if stage and not block else 1
            y = b.op("Relu", conv(x, channels, inner, 1))
            y = conv(b.op("Relu", conv(y, inner, inner, 3, stride)), inner, 4 * inner, 1, gain=0.3)
            shortcut = x if block else conv(x, channels, 4 * inner, 1, stride)
            x, channels = b.op("Relu", b.op("Add", y, shortcut)), 4 * inner
    x = b.op("Flatten", b.op("GlobalAveragePool", x))
    b.output("y", b.op("Gemm", x, b.random(classes, channels), b.random(classes), transB=1))
    return b.build()


def images(dtype, batch, size=224):
    return {"image": np.random.default_rng(size).normal(size=(batch, 3, size, size)).astype(dtype)}
