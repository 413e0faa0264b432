"""A time-out holds at whatever stage the daemon falls silent."""

import socket
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import trio

from gerund.wire.codec import Encoder
from gerund.wire.link import Link
from gerund_client import AsyncClient, Client
from gerund_client.cli import served
from tests.cli.gectl import gectl
from tests.daemon.support import fails

# Each travels inline, and together they overfill the socket.
MANY = {f"x{number}": np.ones(15_000, np.float32) for number in range(20)}


def never_accepts(listener, done):
    done.wait()


def never_ends_its_reply(listener, done):
    with listener.accept()[0] as peer:
        peer.sendall(Encoder().encode({"id": 1, "result": {}}, 1 << 24))
        while not done.wait(0.001):
            peer.sendall(b"x")


def talks_only_to_others(listener, done):
    with listener.accept()[0] as peer:
        while not done.is_set():
            peer.sendall(Encoder().encode({"id": 99, "result": {}}, 0) * 1000)


def only_lists(listener, done):
    with listener.accept()[0] as peer:
        link = Link(peer)
        while True:
            for frame in link.receive():
                if frame.header["op"] == "list":
                    link.send({"id": frame.header["id"], "result": {"models": []}})


@contextmanager
def stuck(behaviour):
    def behave():
        with suppress(OSError):
            behaviour(listener, done)

    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/sock")
        listener.listen()
        done = threading.Event()
        threading.Thread(target=behave, daemon=True).start()
        try:
            yield Path(folder, "sock")
        finally:
            done.set()


def calls(client):
    return [
        lambda: client.list(timeout=0.02),
        lambda: client.status(timeout=0),
        lambda: client.status(timeout=-1),
        lambda: client.inspect("m", timeout=0.02),
        lambda: client.infer("m", MANY, timeout=0.02),
    ]


@pytest.mark.parametrize("behaviour", [never_accepts, never_ends_its_reply, talks_only_to_others])
@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_every_call_ends(kind, behaviour):
    async def ask_all(client):
        for call in calls(client):
            with fails("deadline_exceeded", "did not answer"):
                await call()
        await client.aclose()

    with stuck(behaviour) as path:
        if kind is AsyncClient:
            return trio.run(ask_all, AsyncClient(path))
        with Client(path) as client:
            for call in calls(client):
                with fails("deadline_exceeded", "did not answer"):
                    call()


async def test_a_subscription_that_is_never_confirmed_gives_no_record():
    with stuck(never_accepts) as path:
        stream = AsyncClient(path).subscribe("m")
        assert [await stream.get(0.01), await stream.get(0)] == [None, None]
        assert not stream.finished
        await stream.aclose()


def test_a_time_out_that_is_no_number_is_refused():
    with fails("invalid_argument", "not nan"):
        Client("/nowhere").list(timeout=float("nan"))


@pytest.mark.parametrize("behaviour", [never_accepts, only_lists])
@pytest.mark.parametrize("command", ["infer", "bench"])
def test_a_commands_time_out_covers_its_questions_about_the_model(command, behaviour, monkeypatch):
    monkeypatch.setattr(served, "ANSWER_SECONDS", None)
    with stuck(behaviour) as path:
        line = command, "m", "--random", "--timeout", 0.1, "--socket", path, "--json"
        assert gectl(*line, status=1).json["error"]["code"] == "deadline_exceeded"
