"""One line per event on stderr, as key=value text or JSON, whatever users put in the values."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any

import structlog
from structlog.typing import EventDict

from gerund.errors import Code, GerundError
from gerund_daemon.system.backlog import Backlog
from gerund_daemon.system.settings import Log

_PRIORITIES = MappingProxyType({"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2})
# An error may quote a request, whose names can take up a megabyte.
_LONGEST_REASON = 2000
_PLAIN = re.compile(r"[A-Za-z0-9_./:@+-]+")


@contextmanager
def stderr_never_waiting() -> Iterator[None]:
    """Neither the log nor Python's own warnings can then hold up the loop."""
    with Backlog(sys.stderr.fileno(), _dropped_notice) as backlog, redirect_stderr(backlog):
        yield


def _dropped_notice(count: int) -> str:
    line = structlog.wrap_logger(structlog.ReturnLogger()).error("log_lines_dropped", count=count)
    return f"{line}\n"


def configure_logging(settings: Log) -> None:
    journal = _stderr_is_journal()

    def render(_logger: Any, _method: str, event: EventDict) -> str:
        level = event.pop("level")
        line = {"level": level, "event": event.pop("event"), **event}
        if len(reason := str(line.get("reason", ""))) > _LONGEST_REASON:
            line["reason"] = f"{reason[:_LONGEST_REASON]}..."
        if not journal:
            line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), **line}
        if settings.format == "json":
            text = json.dumps(line, default=str)
        else:
            text = " ".join(f"{key}={_quoted(str(value))}" for key, value in line.items())
        return f"<{_PRIORITIES[level]}>{text}" if journal else text

    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.getLevelNamesMapping()[settings.level.upper()]
        ),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


def _quoted(value: str) -> str:
    return value if _PLAIN.fullmatch(value) else json.dumps(value)


def _stderr_is_journal() -> bool:
    status = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def internal_error(error: Exception) -> GerundError:
    """Log a bug's traceback, and give the error that the caller sees in its place."""
    structlog.get_logger().error("internal_error", exc_info=error)
    return GerundError(Code.INTERNAL, f"a bug in gerundd: {error!r}; its log has the traceback")
