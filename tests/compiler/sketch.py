"""A graph under random construction, with the concrete shape of every value."""

import inspect
import random

import numpy as np

from gerund.graph import GraphBuilder
from gerund.ops import evaluate, infer_node


class Sketch:
    """With `only`, one of an earlier sketch's `possible_misses`, nothing else is unusual."""

    def __init__(self, seed, only=None):
        self.only = only
        self.possible_misses = []
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.builder = GraphBuilder(opset=21)
        self.feed = {}
        self.arrays = {}
        self.outputs = 0
        self.dtype = self.near(np.float32, np.float64)
        self.sizes_are = self.pick("static", "static", "named", "named", "unnamed")

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def near(self, usual, *misses):
        """Mostly what a pattern expects, and now and then something close."""
        frame, place = inspect.currentframe().f_back, ()
        while not place or place[-1][0] == "number":
            place += ((frame.f_code.co_name, frame.f_lineno, frame.f_lasti),)
            frame = frame.f_back
        for index, miss in enumerate(misses):
            self.possible_misses.append((place, index))
            if self.only == (place, index):
                self.only = ()
                return miss
        return self.pick(*misses) if misses and self.rarely(0.12) else usual

    def rarely(self, probability):
        return self.only is None and self.chance(probability)

    def size(self):
        """A size that requests choose."""
        return 0 if self.rarely(0.03) else self.pick(1, 1, 2, 3, 5, 7, 17, 35)

    def width(self):
        return self.pick(3, 4, 8, 16, 19, 40, 133)

    def shape(self, value):
        return self.arrays[value].shape

    def draw(self, shape, scale=1.0):
        return np.asarray(self.numbers.standard_normal(shape) * scale, self.dtype)

    def input(self, array, free=()):
        """`free` are the axes whose sizes the graph may leave open."""
        name = f"x{len(self.feed)}"
        declared = [
            {"static": size, "named": f"n{size}", "unnamed": None}[self.sizes_are]
            if axis in free
            else size
            for axis, size in enumerate(array.shape)
        ]
        value = self.builder.input(name, array.dtype, declared)
        self.feed[name] = self.arrays[value] = array
        return value

    def tensor(self, *shape, free=()):
        return self.input(self.draw(shape), free)

    def weights(self, *shape, scale=1.0):
        array = self.draw(shape, scale)
        return self.input(array) if self.rarely(0.1) else self.constant(array)

    def constant(self, array):
        value = self.builder.constant(array)
        self.arrays[value] = value.constant
        return value

    def number(self, usual, *misses):
        shape = (1,) if self.rarely(0.12) else ()
        return self.constant(np.full(shape, self.near(usual, *misses), self.dtype))

    def ints(self, *numbers):
        return self.constant(np.array(numbers, np.int64))

    def operand_for(self, value):
        """A bias, a residual, or something that broadcasts oddly."""
        shape = self.shape(value)
        odd = tuple(self.pick(size, 1) for size in shape[self.random.randint(0, len(shape)) :])
        wider = (2, *(1,) * len(shape)) if len(shape) < 5 else ()
        chosen = self.near(self.pick(shape[-1:], shape, odd, odd), wider, ())
        return self.pick(self.weights, self.tensor)(*chosen)

    def node(self, op_type, *inputs, outputs=1, **attrs):
        node = self.builder.node(op_type, inputs, attrs, outputs=outputs)
        infer_node(node)
        results = evaluate(node, [value and self.arrays[value] for value in inputs])
        self.arrays.update(zip(node.outputs, results, strict=True))
        return node.outputs

    def op(self, op_type, *inputs, **attrs):
        """Now and then the result is also an output, gets a second reader, or is passed on."""
        (value,) = self.node(op_type, *inputs, **attrs)
        if self.rarely(0.03):
            self.output(value)
        elif self.rarely(0.03):
            self.output(*self.node("Neg" if value.dtype.kind == "f" else "Shape", value))
        return self.node("Identity", value)[0] if self.rarely(0.03) else value

    def either_way(self, op_type, left, right):
        return self.op(op_type, *self.pick((left, right), (right, left)))

    def sizes(self, value, *parts):
        """A shape as exporters compute it; "2" is the size of the value's axis 2."""
        pieces = []
        for part in parts:
            if isinstance(part, str):
                size = self.op("Gather", self.op("Shape", value), self.constant(np.int64(part)))
            pieces.append(
                self.op("Unsqueeze", size, self.ints(0))
                if isinstance(part, str)
                else self.ints(part)
            )
        return self.op("Concat", *pieces, axis=0)

    def output(self, value):
        self.builder.output(f"y{self.outputs}", value)
        self.outputs += 1
