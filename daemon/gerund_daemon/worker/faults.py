"""A Python exception fails one request, not the worker."""

import json
import sys
import traceback

from gerund.errors import Code, GerundError


def as_gerund_error(error: Exception) -> GerundError:
    """What the caller is told. A bug's traceback goes to the log, on one line."""
    if isinstance(error, GerundError):
        return GerundError(error.code, error.message)
    if isinstance(error, MemoryError):
        return GerundError(Code.RESOURCE_EXHAUSTED, f"the worker ran out of memory: {error}")
    trace = json.dumps("".join(traceback.format_exception(error)))
    print(f"level=error event=worker_internal_error exception={trace}", file=sys.stderr)
    return GerundError(
        Code.INTERNAL, f"a bug in Gerund: {error!r}; gerundd's log has the traceback"
    )
