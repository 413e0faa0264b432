"""What callers hand to a loaded model and get back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from gerund.graph import Array, DType
from gerund.runtime.preparation import Preparation

# (output name, dtype, shape) -> a writable row-major array that the output is computed into.
Allocate: TypeAlias = Callable[[str, DType, tuple[int, ...]], Array]


@dataclass(frozen=True, slots=True)
class LoadOptions:
    device: str = "cpu"
    # None is every CPU that the process may use.
    threads: int | None = None
    guard: bool = True
    # Bounds the arena, and each tensor outside it. None is the machine's memory.
    memory_limit: int | None = None
    # With several devices: "batch", "height" or "weights". None picks by an estimate.
    cut: str | None = None
    # Whether `cuda` may round the factors of float32 products and convolutions to TF32.
    tf32: bool = False
    # What a refusal calls `memory_limit`, so that whoever reads it can find the setting.
    memory_limit_name: str = "the memory limit"
    # What an earlier load of the same compiled model made, or an empty one to be filled.
    preparation: Preparation | None = field(default=None, repr=False)
    # Whether `cpu` may use Strassen's scheme, which mixes the rounding errors of a sequence's rows.
    strassen: bool = True
    # "bf16" lets `cpu` round the factors of products and convolutions, if it has the instructions.
    precision: str = "fp32"


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    dtype: str
    # A str is a size that requests choose; "?" has no name. None is any rank.
    shape: tuple[int | str, ...] | None
    optional: bool = False


@dataclass(slots=True)
class RunResult:
    outputs: dict[str, Array]
    # The seed that random operators used, for a replay.
    seed: int
    # Names of the tasks in which the overflow guard tripped.
    tripped: Sequence[str]
