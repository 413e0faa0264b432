"""`gectl serve`.

This process becomes the daemon, so signals, the exit status and systemd's protocols are the
daemon's own. Once it listens, the daemon runs the same command line again as its loader, which
takes the compiler's memory with it when it ends.
"""

import os
import signal
import sys
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import click

from gerund.errors import Code, GerundError
from gerund.wire.address import LOADER_SOCKET, find_socket
from gerund_client import Client
from gerund_client.cli.app import App, command
from gerund_client.cli.parameters import FILE
from gerund_client.cli.sources import load_options, load_source
from gerund_client.cli.takeover import become

# -P keeps the working folder off the import path.
_PYTHON = (sys.executable, "-P", "-m")
_DAEMON_FLAGS = ("http", "grpc", "config", "state_dir")


@command
@click.argument("sources", metavar="SOURCE...", type=FILE, nargs=-1, required=True)
@click.option("--http", metavar="HOST:PORT", help="Also serve HTTP, with health and metrics.")
@click.option("--grpc", metavar="HOST:PORT", help="Also serve gRPC.")
@click.option("--config", type=FILE, help="The daemon's settings, such as tokens and limits.")
@click.option(
    "--state-dir",
    type=FILE,
    metavar="DIR",
    help="Keep models and overflow reports here.  [default: a folder that goes at the end]",
)
@click.option(
    "--name",
    "names",
    metavar="NAME",
    multiple=True,
    help="A model's name; one for each SOURCE, in order.  [default: the source's]",
)
@load_options
def main(app: App, sources: Sequence[Path], names: Sequence[str], **options: Any) -> None:
    """Run a daemon in the foreground with each SOURCE loaded, until Ctrl-C or SIGTERM.

    A SOURCE is an .onnx or .gem file, a model's folder, or hf:OWNER/NAME. The daemon reports
    itself ready once every model is. The options of `load` apply to them all.
    """
    if names and len(names) != len(sources):
        raise click.UsageError(f"give --name once for each of the {len(sources)} sources")
    flags = {key.replace("_", "-"): options.pop(key) for key in _DAEMON_FLAGS}
    if socket := os.environ.get(LOADER_SOCKET):
        _load_all(app, Path(socket), sources, names, options)
        return
    given = [f"--{key}={value}" for key, value in {**flags, "socket": app.socket}.items() if value]
    loader = [*_PYTHON, "gerund_client.cli", *app.arguments]
    become([*_PYTHON, "gerund_daemon", *given, "--loader", *loader])


def _load_all(
    app: App, socket: Path, sources: Sequence[Path], names: Sequence[str], options: dict[str, Any]
) -> None:
    # The daemon's way of calling the loading off, after which temporary files must still go.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    loaded: dict[str, Path] = {}
    with Client(socket) as client:
        for source, name in zip_longest(sources, names):
            model = load_source(app, client, source, name, options)
            if model.name in loaded:
                raise GerundError(
                    Code.ALREADY_EXISTS,
                    f"{loaded[model.name]} and {source} are both called {model.name!r}; "
                    "give each a --name of its own",
                )
            loaded[model.name] = source
    if not (app.socket or find_socket() == socket):
        app.warn(f"another daemon has the usual socket; reach this one with --socket {socket}")
    app.say(f"Serving {', '.join(loaded)}; Ctrl-C stops")
