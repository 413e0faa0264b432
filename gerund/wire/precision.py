"""What the factors of a model's products and convolutions are rounded to."""

from gerund.errors import Code, GerundError

PRECISIONS = ("fp32", "bf16")
BF16_UNAVAILABLE = (
    "bf16 needs the cpu device on a processor with AVX512-BF16 or Arm's BF16, "
    "so the model runs in float32"
)


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise GerundError(
            Code.INVALID_ARGUMENT, f"precision must be 'fp32' or 'bf16', not {precision!r:.200}"
        )
