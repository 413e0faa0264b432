"""Small models with MatMulNBits, for the tests of its lowering and kernels."""

import numpy as np
import onnx

from tests.lower.lowering import model_of, normal


class Layers:
    """Writes calls that share their settings, and collects the weights that those need."""

    def __init__(self, bits=4, block=32, level=4, zeros=None, dtype=np.float32):
        self.bits, self.block, self.level, self.zeros, self.dtype = bits, block, level, zeros, dtype
        self.constants = {}
        self._random = np.random.default_rng([bits, block])

    def product(self, result, x, depth, width, bias=False):
        blocks = -(-depth // self.block)
        scales = self._random.uniform(-1, 1, (width, blocks)) / 2**self.bits
        operands = [self._bytes(width, blocks, self.block * self.bits // 8), scales, None, None]
        if self.zeros == "packed":
            operands[2] = self._bytes(width, -(-blocks * self.bits // 8))
        elif self.zeros == "floats":
            operands[2] = self._random.uniform(0, 2**self.bits, (width, blocks))
        operands += [normal(width)] * bias
        names = [x]
        for role, array in zip("wszgb", operands, strict=False):
            names.append("" if array is None else f"{result}_{role}")
            if array is not None:
                is_real = array.dtype.kind == "f"
                self.constants[names[-1]] = array.astype(self.dtype) if is_real else array
        sizes = f"K={depth}, N={width}, bits={self.bits}, block_size={self.block}"
        call = f"com.microsoft.MatMulNBits<{sizes}, accuracy_level={self.level}>"
        return f"{result} = {call}({', '.join(names).rstrip(', ')})\n"

    def gated(self, depth, width, bias=False):
        products = self.product("g", "x", depth, width, bias) + self.product("u", "x", depth, width)
        return products + "s = Sigmoid(g) a = Mul(g, s) y = Mul(a, u)"

    def model(self, body, inputs, outputs="y", dims=None):
        model = model_of(body, inputs, self.constants, outputs, 21, dims)
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        return model

    def _bytes(self, *shape):
        return self._random.integers(0, 256, shape, np.uint8)


def tied_embedding():
    """Rows of a table, times that table."""
    layers = Layers()
    body = """
        table = Reshape(y_w, flat)
        x = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, y_s)
    """ + layers.product("y", "x", 64, 50)
    layers.constants["flat"] = np.array([50, 32])
    return layers.model(body, {"ids": np.zeros(3, np.int64)})
