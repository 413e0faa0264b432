"""RNN, GRU and LSTM: one loop over time, and a cell for each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from gerund.graph import Array, Node, Shape
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.ops.activations import FLOAT_FUNCTIONS, PARAMETER_DEFAULTS
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import choice, expect_rank, expect_shape, typed
from gerund.ops.products import matmul
from gerund.ops.rearrangement import reverse_sequences

_SHARED_ACTIVATIONS = (
    "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus",
)  # fmt: skip
# Each function, with the defaults of the parameters that it takes.
_ACTIVATIONS: MappingProxyType[str, tuple[Callable[..., Any], Any]] = MappingProxyType(
    {
        **{n: (FLOAT_FUNCTIONS[n], PARAMETER_DEFAULTS.get(n, {})) for n in _SHARED_ACTIVATIONS},
        "Relu": (lambda x: np.maximum(x, 0), {}),
        "Affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
        "ScaledTanh": (
            lambda x, alpha, beta: alpha * np.tanh(beta * x),
            {"alpha": 1.0, "beta": 1.0},
        ),
    }
)
# Models spell the names in any case.
_SPELLINGS = MappingProxyType({name.lower(): name for name in _ACTIVATIONS})
_DEFAULT_ACTIVATIONS = MappingProxyType(
    {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
)
GATES = MappingProxyType({"RNN": 1, "GRU": 3, "LSTM": 4})


class Activation(NamedTuple):
    name: str
    # "alpha" and "beta", as far as the function takes them.
    parameters: Mapping[str, float]

    def __call__(self, x: Array) -> Array:
        return np.asarray(_ACTIVATIONS[self.name][0](x, **self.parameters))


class _Layer(NamedTuple):
    """One direction's weights, but for those applied to the input."""

    node: Node
    recurrence: Array
    bias: Array
    peepholes: Array | None
    activations: Sequence[Activation]

    def gate(self, index: int, x: Array) -> Array:
        limit = self.node.attrs.get("clip")
        return self.activations[index](x if limit is None else np.clip(x, -limit, limit))


# (layer, the projected input of one step, *state) -> the new state, hidden first
_Cell = Callable[..., list[Array]]


def _plain_cell(layer: _Layer, x: Array, hidden: Array) -> list[Array]:
    return [layer.gate(0, x + hidden @ layer.recurrence.T + layer.bias)]


def _gru_cell(layer: _Layer, x: Array, hidden: Array) -> list[Array]:
    split = 2 * hidden.shape[1]
    gates = x[:, :split] + hidden @ layer.recurrence[:split].T + layer.bias[:split]
    update, reset = np.split(layer.gate(0, gates), 2, 1)
    weights, bias = layer.recurrence[split:].T, layer.bias[split:]
    if layer.node.attrs.get("linear_before_reset", 0):
        recalled = reset * (hidden @ weights + bias)
    else:
        recalled = (reset * hidden) @ weights + bias
    return [(1 - update) * layer.gate(1, x[:, split:] + recalled) + update * hidden]


def _lstm_cell(layer: _Layer, x: Array, hidden: Array, cell: Array) -> list[Array]:
    admit, emit, forget, candidate = np.split(x + hidden @ layer.recurrence.T + layer.bias, 4, 1)

    def gate(index: int, value: Array, memory: Array) -> Array:
        if layer.peepholes is not None:
            value = value + layer.peepholes.reshape(3, -1)[index] * memory
        return layer.gate(0, value)

    admit = gate(0, admit, cell)
    forget = 1 - admit if layer.node.attrs.get("input_forget", 0) else gate(2, forget, cell)
    cell = forget * cell + admit * layer.gate(1, candidate)
    return [gate(1, emit, cell) * layer.activations[2](cell), cell]


def backwards(node: Node) -> tuple[bool, ...]:
    """For each direction, whether it runs from the last step to the first."""
    direction = choice(node, "direction", "forward", "reverse", "bidirectional")
    return (False, True) if direction == "bidirectional" else (direction == "reverse",)


def activations(node: Node) -> list[list[Activation]]:
    """Those of each direction."""
    defaults = _DEFAULT_ACTIVATIONS[node.op_type]
    wanted = defaults * len(backwards(node))
    names = node.attrs.get("activations") or wanted
    if len(names) < len(wanted) or any(name.lower() not in _SPELLINGS for name in names):
        raise ValueError(f"activations is {list(names)}, not {len(wanted)} known functions")
    given = {key: iter(node.attrs.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    found = [
        Activation(name, {key: next(given[key], x) for key, x in _ACTIVATIONS[name][1].items()})
        for name in (_SPELLINGS[name.lower()] for name in names)
    ]
    return [found[start : start + len(defaults)] for start in range(0, len(wanted), len(defaults))]


def recurrent_shapes(node: Node, x: Operand, *others: Operand | None) -> list[Shape]:
    weights, recurrence, bias, lengths, hidden, cell, peepholes = (*others, *[None] * 7)[:7]
    expect_rank(x.shape, 3, "the input")
    expect_rank(recurrence.shape if recurrence else (), 3, "R")
    assert recurrence
    gates = GATES[node.op_type]
    batch_first, directions = node.attrs.get("layout", 0), len(backwards(node))
    steps, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    size = node.attrs.get("hidden_size", recurrence.shape[2])
    state = (batch, directions, size) if batch_first else (directions, batch, size)
    expect_shape(weights, (directions, gates * size, x.shape[2]), "W")
    expect_shape(recurrence, (directions, gates * size, size), "R")
    expect_shape(bias, (directions, 2 * gates * size), "B")
    expect_shape(lengths, (batch,), "sequence_lens")
    expect_shape(hidden, state, "initial_h")
    expect_shape(cell, state, "initial_c")
    expect_shape(peepholes, (directions, 3 * size), "P")
    sequence = (batch, steps, directions, size) if batch_first else (steps, *state)
    return [sequence, state, state][: len(node.outputs)]


def _sample_cuts(node: Node, *inputs: Operand | None) -> Iterator[Cut]:
    batch_first = node.attrs.get("layout", 0)
    axis = 0 if batch_first else 1
    axes = (axis, None, None, None, 0, axis, axis)
    given = tuple(operand and own for operand, own in zip(inputs, axes, strict=False))
    yield Cut(given, 0 if batch_first else 2, later_outputs=axis)


def _unroll(
    cell: _Cell, layer: _Layer, projected: Array, lengths: Array, state: list[Array]
) -> list[Array]:
    """Every step's hidden state, zero past a sample's length, and then the final state."""
    history = np.zeros((len(projected), *state[0].shape), projected.dtype)
    for step, x in enumerate(projected):
        running = (step < lengths)[:, None]
        pairs = zip(cell(layer, x, *state), state, strict=True)
        state = [np.where(running, new, old) for new, old in pairs]
        history[step] = np.where(running, state[0], 0)
    return [history, *state]


def _recurrent(name: str, states: int, cell: _Cell) -> Operator:
    def kernel(
        node: Node, x: Array, weights: Array, recurrence: Array, *others: Any
    ) -> list[Array]:
        bias, lengths, *initial, peepholes = (*others, *[None] * 5)[:5]
        if batch_first := node.attrs.get("layout", 0):
            x, initial = x.swapaxes(0, 1), [s if s is None else s.swapaxes(0, 1) for s in initial]
        steps, batch = x.shape[:2]
        directions, rows, size = recurrence.shape
        bias = np.zeros((directions, 2 * rows), x.dtype) if bias is None else bias
        lengths = np.full(batch, steps) if lengths is None else lengths
        mirrored = reverse_sequences(x, lengths)
        functions = activations(node)
        results = []
        for d, is_backward in enumerate(backwards(node)):
            peephole = None if peepholes is None else peepholes[d]
            layer = _Layer(node, recurrence[d], bias[d, rows:], peephole, functions[d])
            projected = matmul(mirrored if is_backward else x, weights[d].T) + bias[d, :rows]
            state = [np.zeros((batch, size), x.dtype) if s is None else s[d] for s in initial]
            history, *final = _unroll(cell, layer, projected, lengths, state[:states])
            history = reverse_sequences(history, lengths) if is_backward else history
            results.append([history, *final])
        outputs = [np.stack(parts, -3) for parts in zip(*results, strict=True)]
        return [np.moveaxis(y, -2, 0) for y in outputs] if batch_first else outputs

    return Operator(
        name,
        recurrent_shapes,
        kernel,
        typed(FLOAT_TYPES, indices=(4,)),
        cut=_sample_cuts,
    )


OPERATORS = (
    _recurrent("RNN", 1, _plain_cell),
    _recurrent("GRU", 1, _gru_cell),
    _recurrent("LSTM", 2, _lstm_cell),
)
