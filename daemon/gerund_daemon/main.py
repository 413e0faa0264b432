"""The gerundd command."""

import argparse
import os
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import trio

from gerund.errors import GerundError
from gerund_daemon.service import serve
from gerund_daemon.system.logs import configure_logging, stderr_never_waiting
from gerund_daemon.system.settings import Flags, read_settings


def main(arguments: Sequence[str] | None = None) -> None:
    given = vars(_parser().parse_args(arguments))
    only_check = given.pop("check")
    flags = Flags(**given)
    os.umask(0o077)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        with _apart_from_others(flags) as flags, stderr_never_waiting():
            settings = read_settings(flags)
            if not only_check:
                configure_logging(settings.log)
                trio.run(serve, flags, settings)
    except* GerundError as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        print(f"gerundd: {error}", file=sys.stderr)
    else:
        return
    sys.exit(1)


@contextmanager
def _apart_from_others(flags: Flags) -> Iterator[Flags]:
    """`gectl serve` shares no state with the user's lasting daemon, and may run beside it."""
    if not flags.loader:
        yield flags
        return
    with TemporaryDirectory(prefix="gerund-serve-", ignore_cleanup_errors=True) as folder:
        yield replace(
            flags,
            state_dir=flags.state_dir or Path(folder, "state"),
            spare_socket=None if flags.socket else Path(folder, "gerund.sock"),
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gerundd", description="Serve ONNX models.")
    add = parser.add_argument
    add("--socket", type=Path, metavar="PATH", help="the Unix socket to listen on")
    add("--state-dir", type=Path, metavar="DIR", help="where models and reports are stored")
    add("--config", type=Path, metavar="FILE", help="a TOML file of settings")
    add("--http", metavar="HOST:PORT", help="also serve the Open Inference Protocol and metrics")
    add("--grpc", metavar="HOST:PORT", help="also serve that protocol over gRPC")
    add("--check", action="store_true", help="read the settings, and exit with 1 if they are bad")
    add("--loader", nargs=argparse.REMAINDER, default=(), help=argparse.SUPPRESS)
    add("--version", action="version", version=f"gerundd {version('gerund')}")
    return parser
