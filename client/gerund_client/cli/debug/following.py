"""A subscription that outlives the daemon's restarts, for commands that run until stopped."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import click

from gerund.errors import Code, GerundError
from gerund.wire.records import Record
from gerund.wire.selection import Selection
from gerund_client import Client
from gerund_client.cli.app import App
from gerund_client.cli.text import duration_text, printable
from gerund_client.subscription import Subscription

# Short enough for the live table to answer a key at once.
_IDLE_SECONDS = 0.05
_FIRST_RETRY = 0.05
_LONGEST_RETRY = 1.0


class Follower:
    """Subscribes at once. Iterating ends with the last step asked for, or with an unload."""

    def __init__(self, app: App, client: Client, name: str, selection: Selection) -> None:
        self._app, self._client, self._name, self._selection = app, client, name, selection
        self._next_step = 0
        self._stream = self._subscribe()

    def __iter__(self) -> Iterator[Record | None]:
        """Records, and None now and then while there are none."""
        while not self._stream.finished:
            try:
                record = self._stream.get(_IDLE_SECONDS)
            except GerundError as error:
                if error.code == Code.NOT_FOUND:
                    notice(self._app, error.message)
                    return
                if error.code != Code.UNAVAILABLE:
                    raise
                record = self._resubscribe(error)
            if record and record.kind != "gap":
                self._next_step = max(self._next_step, record.step + 1)
            yield record

    def close(self) -> None:
        self._stream.close()

    def _subscribe(self) -> Subscription:
        selection = replace(self._selection, first_step=self._next_step)
        return Subscription(self._client.socket_path, self._name, selection)

    def _resubscribe(self, cause: GerundError) -> Record:
        self._app.warn(f"{cause.message}; waiting for it to come back")
        lost_at, delay = time.time(), _FIRST_RETRY
        while True:
            time.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY)
            try:
                self._stream = self._subscribe()
            except GerundError as error:
                if not error.retryable:
                    raise
            else:
                message = (
                    f"resubscribed after {duration_text(time.time() - lost_at)} without the daemon"
                )
                step = self._next_step
                return Record("gap", self._name, step, lost_at, exact=False, message=message)


def notice(app: App, message: str) -> None:
    """A remark that is no result, so it stays out of pipes."""
    click.echo(printable(message), err=True)


@contextmanager
def until_stopped() -> Iterator[None]:
    """Ctrl-C and SIGTERM end the block in good order: that is how a watch usually ends."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
