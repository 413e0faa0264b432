"""How a model is named, configured and described."""

import math
import re
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Self, get_args

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.messages import optional
from gerund.wire.precision import check_precision

if TYPE_CHECKING:
    from gerund.wire.tensors import Array

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise GerundError(
            Code.INVALID_ARGUMENT,
            f"{name[:200]!r} is not a model name: use 1 to 128 ASCII letters, digits, "
            "'_', '.' and '-', and start with neither '.' nor '-'",
        )
    return name


def name_from(stem: str) -> str:
    """The model name nearest to a file's stem."""
    return re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", stem)[:128]


@dataclass(frozen=True, slots=True)
class ModelOptions:
    device: str = "cpu"
    # None is every CPU that the daemon may use.
    threads: int | None = None
    guard: bool = True
    # The most rows, along axis 0, that queued requests are joined into.
    max_batch: int = 1
    # Seconds that a request waits for others to join it.
    max_batch_delay: float = 0.002
    # Seconds that one run may take. None is the daemon's `run_limit`.
    run_limit: float | None = None
    reject_non_finite: bool = False
    # Whether overflow reports hold the request's inputs.
    save_inputs: bool = True
    # With several devices: "batch", "height" or "weights". None picks by an estimate.
    cut: str | None = None
    # Whether `cuda` may round the factors of float32 products and convolutions to TF32.
    tf32: bool = False
    # Whether `cpu` may use Strassen's scheme, which mixes the rounding errors of a sequence's rows.
    strassen: bool = True
    # "bf16" lets `cpu` round the factors of products and convolutions, if it has the instructions.
    precision: str = "fp32"

    def __post_init__(self) -> None:
        check_precision(self.precision)
        for key in ("threads", "max_batch", "run_limit"):
            value = getattr(self, key)
            if value is not None and not 0 < value < math.inf:
                raise GerundError(Code.INVALID_ARGUMENT, f"{key} must be above 0, not {value}")
        if not 0 <= self.max_batch_delay <= 60:
            raise GerundError(
                Code.INVALID_ARGUMENT,
                f"max_batch_delay must be 0 to 60 seconds, not {self.max_batch_delay}",
            )

    @classmethod
    def from_wire(cls, given: Fields) -> Self:
        kinds: Fields = {
            option.name: (*get_args(option.type), option.type)[0] for option in fields(cls)
        }
        values = {key: optional(given, key, kind) for key, kind in kinds.items()}
        return cls(**{key: value for key, value in values.items() if value is not None})

    def to_wire(self) -> Fields:
        return asdict(self)


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    # "starting", "ready", "restarting", "failed" or "stored".
    state: str
    options: ModelOptions
    checksum: str
    size: int
    loaded_at: float
    worker_pid: int | None = None
    # Each has a name, dtype, shape and `optional`.
    inputs: list[Fields] = field(default_factory=list)
    outputs: list[Fields] = field(default_factory=list)
    requests: int = 0
    failures: int = 0
    overflows: int = 0
    queued: int = 0
    restarts: int = 0
    last_error: str | None = None
    # The worker's "plans", "hits" and "misses".
    plan_cache: dict[str, int] = field(default_factory=dict)
    # The types of operator that have no native kernel here, under "numpy" and "onnx.reference".
    slow_operators: dict[str, list[str]] = field(default_factory=dict)
    # From a load with `verify`: how many "requests" were replayed, and their largest "error".
    verified: Fields | None = None
    # What the worker multiplies in, which is "fp32" where it cannot do as `options` ask.
    precision: str | None = None
    # The time from arrival to answer, summed over the requests that succeeded.
    request_seconds: float = 0.0

    @classmethod
    def from_wire(cls, given: Fields) -> Self:
        known = {item.name: given[item.name] for item in fields(cls) if item.name in given}
        known["options"] = ModelOptions.from_wire(given["options"])
        return cls(**known)

    def to_wire(self) -> Fields:
        return asdict(self)


class Outputs(dict[str, "Array"]):
    """Output arrays by name, and how the request went."""

    def __init__(self, arrays: "dict[str, Array]", result: Fields) -> None:
        super().__init__(arrays)
        self.request_id: str = result["request_id"]
        # The tasks in which the overflow guard tripped; empty if it did not.
        self.tripped: list[str] = result.get("tripped", [])
        # Stands for the outputs that stayed in the worker.
        self.kept: str | None = result.get("kept")
        self.queue_time: float = result["queue_time"]
        self.compute_time: float = result["compute_time"]
        self.batch_size: int = result["batch_size"]
