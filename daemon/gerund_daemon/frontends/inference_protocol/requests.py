"""The parts of an inference request that are no tensors: the version and the parameters."""

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.messages import optional

# Gerund keeps one version of each model.
VERSION = "1"
# Triton's other extensions. Ignoring one of these would give an answer to another question.
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")


def invalid(message: str) -> GerundError:
    return GerundError(Code.INVALID_ARGUMENT, message)


def check_version(version: str | None) -> None:
    if version and version != VERSION:
        raise GerundError(Code.NOT_FOUND, f"a model's only version is {VERSION}")


def check_parameters(parameters: Fields) -> None:
    """Those of a request, an input or an output."""
    for key in parameters:
        if key in _UNSUPPORTED and parameters[key]:
            raise GerundError(Code.UNSUPPORTED, f"the parameter {key!r} is not supported")


def timeout_of(parameters: Fields) -> float | None:
    """A request's deadline, in seconds."""
    microseconds = optional(parameters, "timeout", int) or 0
    if not 0 <= microseconds < 2**63:
        raise invalid("'timeout' must be a number of microseconds")
    return microseconds / 1e6 or None
