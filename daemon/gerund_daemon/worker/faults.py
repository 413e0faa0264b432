"""A Python exception fails one request, not the worker, unless it lost the device."""

import json
import os
import sys
import traceback

from gerund.drivers.contract import DeviceLost
from gerund.errors import Code, GerundError


def log_or_exit(error: Exception) -> None:
    """Log a bug's traceback, on one line. End the process if it has lost its device."""
    if isinstance(error, DeviceLost):
        _log(event="device_lost", cause=error.message)
        # Only a new process gets the device back, and the daemon starts one.
        os._exit(1)
    if not isinstance(error, GerundError | MemoryError):
        _log(event="worker_internal_error", exception="".join(traceback.format_exception(error)))


def as_gerund_error(error: Exception) -> GerundError:
    """What the caller is told of an error that `log_or_exit` has seen."""
    if isinstance(error, GerundError):
        return GerundError(error.code, error.message)
    if isinstance(error, MemoryError):
        return GerundError(Code.RESOURCE_EXHAUSTED, f"the worker ran out of memory: {error}")
    return GerundError(
        Code.INTERNAL, f"a bug in Gerund: {error!r}; gerundd's log has the traceback"
    )


def _log(**fields: str) -> None:
    """The daemon reads this, and writes it in the log's format."""
    print(json.dumps(fields), file=sys.stderr, flush=True)
