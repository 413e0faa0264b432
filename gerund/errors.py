"""The one exception that users see, and its stable codes."""

from enum import StrEnum


class Code(StrEnum):
    INVALID_ARGUMENT = "invalid_argument"
    INVALID_MODEL = "invalid_model"
    UNSUPPORTED = "unsupported"
    NOT_FOUND = "not_found"
    ALREADY_EXISTS = "already_exists"
    PERMISSION_DENIED = "permission_denied"
    RESOURCE_EXHAUSTED = "resource_exhausted"
    OVERLOADED = "overloaded"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    CANCELLED = "cancelled"
    UNAVAILABLE = "unavailable"
    WORKER_FAILED = "worker_failed"
    NON_FINITE = "non_finite"
    VERIFICATION_FAILED = "verification_failed"
    VERSION_MISMATCH = "version_mismatch"
    PROTOCOL_ERROR = "protocol_error"
    INTERNAL = "internal"


class GerundError(Exception):
    """A failure with a stable `code` for programs and a `message` that names the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = str(code)
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def retryable(self) -> bool:
        """Whether the same request may succeed if it is sent again later."""
        return self.code in (Code.OVERLOADED, Code.UNAVAILABLE)
