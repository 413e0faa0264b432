"""What every command gets: the common options, the daemon and the terminal."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

import click

from gerund_client.cli.text import printable, table_lines, to_json

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from gerund_client import Client

Callback = TypeVar("Callback", bound=Callable[..., Any])

# How long a question that needs no worker waits for a daemon that has stopped answering.
ANSWER_SECONDS = 30
# Off a terminal each row stays on one line, for grep.
_UNLIMITED_WIDTH = 100_000


class App:
    """Results go to standard output; progress and warnings go to standard error.

    Everything that it prints is made `printable` first, and nothing is read as markup. With
    `--json` only `data` reaches standard output, so a command can call both kinds of method.
    """

    def __init__(self, arguments: Sequence[str] = ()) -> None:
        self.arguments = arguments
        self.json = False
        self.socket: str | None = None

    def connect(self) -> Client:
        from gerund_client import Client

        return Client(self.socket)

    @cached_property
    def console(self) -> Console:
        return _console(stderr=False)

    @cached_property
    def error_console(self) -> Console:
        return _console(stderr=True)

    def data(self, data: object) -> None:
        """With `--json`, print one line of JSON."""
        if self.json:
            click.echo(to_json(data))

    def say(self, line: str = "", *, bold: bool = False) -> None:
        if not self.json:
            click.secho(printable(line), bold=bold or None, reset=bold)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Columns under `headers`, of which those that start with ">" are aligned right."""
        if not self.json:
            heading, *lines = table_lines(headers, rows)
            click.echo("\n".join([click.style(heading, bold=True), *lines]))

    def facts(self, facts: Mapping[str, object]) -> None:
        """Labelled values, one a line. Those that are None are left out."""
        shown = {label: value for label, value in facts.items() if value is not None}
        width = max(map(len, shown), default=0)
        for label, value in shown.items():
            self.say(f"{label:<{width}}  {value}")

    def warn(self, message: str) -> None:
        click.secho(f"gectl: warning: {printable(message)}", err=True, fg="yellow")

    @contextmanager
    def working(self, activity: str) -> Iterator[Callable[[str], None]]:
        """On a terminal, show a spinner and the time taken. Yields a way to change the text."""
        if not can_redraw(sys.stderr):
            yield lambda _: None
            return
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        text = TextColumn("{task.description}", markup=False)
        with Progress(
            *(SpinnerColumn(), text, TimeElapsedColumn()),
            console=self.error_console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=5,
        ) as progress:
            task = progress.add_task(printable(activity), total=None)
            yield lambda activity: progress.update(task, description=printable(activity))


def can_redraw(stream: TextIO) -> bool:
    """Whether the stream is a terminal that is ours. A background job would erase others' lines."""
    try:
        return os.tcgetpgrp(stream.fileno()) == os.getpgrp()
    except OSError:
        return stream.isatty()


def make_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """As `App.table`, but for a live display, and fitted to the terminal's width."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        numeric = header.startswith(">")
        table.add_column(
            Text(printable(header.removeprefix(">"))),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _console(*, stderr: bool) -> Console:
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNLIMITED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def common_options(callback: Callback) -> Callback:
    """Add `--json` and `--socket`, which may stand before or after the command."""

    def remember(ctx: click.Context, parameter: click.Parameter, value: object) -> None:
        if value and parameter.name:
            setattr(ctx.ensure_object(App), parameter.name, value)

    shared: dict[str, Any] = {"callback": remember, "expose_value": False, "is_eager": True}
    callback = click.option("--json", is_flag=True, help="Print JSON.", **shared)(callback)
    return click.option(
        "--socket",
        type=click.Path(readable=False),
        help="The daemon's socket.  [default: $GERUND_SOCKET, your daemon's, the system's]",
        **shared,
    )(callback)


def command(callback: Callable[..., object]) -> click.Command:
    """Make a command whose callback takes the `App` first. It may return an exit status."""
    made = click.command()(click.pass_obj(callback))
    common_options(made)
    return made
