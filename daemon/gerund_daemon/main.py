"""The gerundd command."""

import argparse
import os
import resource
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import trio

from gerund.errors import GerundError
from gerund_daemon.service import serve
from gerund_daemon.system.logs import configure_logging, stderr_never_waiting
from gerund_daemon.system.settings import Flags, read_settings


def main(arguments: Sequence[str] | None = None) -> None:
    flags = Flags(**vars(_parser().parse_args(arguments)))
    os.umask(0o077)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        settings = read_settings(flags)
        with stderr_never_waiting():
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gerundd", description="Serve ONNX models.")
    add = parser.add_argument
    add("--socket", type=Path, metavar="PATH", help="the Unix socket to listen on")
    add("--state-dir", type=Path, metavar="DIR", help="where models and reports are stored")
    add("--config", type=Path, metavar="FILE", help="a TOML file of settings")
    add("--http", metavar="HOST:PORT", help="also serve the Open Inference Protocol and metrics")
    add("--version", action="version", version=f"gerundd {version('gerund')}")
    return parser
