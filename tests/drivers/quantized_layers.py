"""Builds statically quantised layers, and computes what they should give in whole numbers."""

import numpy as np

from tests.lower.lowering import model_of, reference

DEQUANTIZE = "real_x = DequantizeLinear(x, x_scale, x_zero)"


def random_bytes(shape, dtype, seed=0):
    """A third of them are at the ends of the range, where products saturate if they can."""
    rng, limits = np.random.default_rng([seed, *shape]), np.iinfo(dtype)
    wide = rng.integers(limits.min - 64, limits.max + 64, shape)
    return wide.clip(limits.min, limits.max).astype(dtype)


def trained_weights(shape, spread=30):
    """Mostly small, with a few as large as int8 allows, as a quantiser leaves them."""
    tails = np.random.default_rng(shape).laplace(0, spread / 1.5, shape)
    return np.rint(tails).clip(-128, 127).astype(np.int8)


def grid(name, scale, zero, dtype):
    """`zero` counts from the lowest number of the type."""
    return {f"{name}_scale": scale, f"{name}_zero": np.array(np.iinfo(dtype).min + zero, dtype)}


def layer(call, x, weights, *, after="y = Identity(sums)", axis=0, zero=0, **others):
    """`call` reads real_x, real_w and real_b, and `after` makes y of its `sums`.

    Scales are powers of two, so that float arithmetic gives the exact result, ties included.
    """
    filters, inputs = weights.shape[axis], {"x": x, **others.pop("inputs", {})}
    scales = np.float32(2.0 ** -(np.arange(filters) % 3 + 6))
    constants = grid("x", 0.25, 101, x.dtype) | {
        "w": weights,
        "w_scale": scales,
        "w_zero": np.full(filters, zero, weights.dtype),
        "b": np.int32(np.arange(filters) * 977 % 4001 - 2000),
        "b_scale": scales / 4,
    }
    body = f"""
        {DEQUANTIZE}
        real_w = DequantizeLinear<axis={axis}>(w, w_scale, w_zero)
        real_b = DequantizeLinear<axis=0>(b, b_scale)
        sums = {call}
        {after}
    """
    dims = others.pop("dims", None)
    return model_of(body, inputs, constants | others, dims=dims), inputs


def rounded_layer(call, x, weights, activation="Identity(sums)", **others):
    """With an output scale at which a few results are clipped."""
    (sums,) = reference(*layer(call, x, weights, **others))
    scale = float(2.0 ** np.floor(np.log2(np.abs(sums).max() / 128)))
    after = f"active = {activation}\n y = QuantizeLinear(active, y_scale, y_zero)"
    return layer(call, x, weights, after=after, **grid("y", scale, 77, x.dtype), **others)
