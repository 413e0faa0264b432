"""What the first release stored and said. Every later release must accept it: never regenerate it.

In conversation.txt each line is one frame in hex, from the client (>) or the daemon (<).
"""

import shutil
from pathlib import Path

import pytest

from gerund.wire.codec import Decoder
from gerund.wire.models import ModelOptions
from tests.daemon.harness import Daemon
from tests.daemon.support import Raw, x_of

KEPT = Path(__file__).parent / "version_1"
# These must still be there, with the same type, but may hold anything.
FREE = frozenset(
    {"version", "limits", "pid", "uptime", "socket", "state_dir", "connections", "held_bytes"}
    | {"worker_pid", "loaded_at", "plan_cache", "runtime", "queue_time", "compute_time"}
    | {"message", "kept", "requests"}
)


@pytest.fixture(scope="module")
def daemon():
    daemon = Daemon()
    shutil.copytree(KEPT / "state", daemon.state_dir)
    with daemon:
        yield daemon


def assert_still_says(new, old, where="frame"):
    assert type(new) is type(old), where
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where}.{key}"
            if key in FREE:
                assert type(new[key]) is type(value), f"{where}.{key}"
            else:
                assert_still_says(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_still_says(*pair, f"{where}[{index}]")
    else:
        assert new == old, where


def test_the_recorded_conversation_gets_the_recorded_answers(daemon):
    with Raw(daemon, greet=False) as raw:
        for line in (KEPT / "conversation.txt").read_text().splitlines():
            data = bytes.fromhex(line[1:])
            if line[0] == ">":
                raw.socket.sendall(data)
                continue
            (recorded,), frame = Decoder().feed(data), raw.receive()
            assert_still_says(frame.header, recorded.header)
            assert frame.payload == recorded.payload


def test_the_state_folder_keeps_its_models_options_and_reports(client):
    assert client.infer("double", x_of(1.5, -4))["y"].tolist() == [3, -8]
    double, square = client.list()
    assert double.options == ModelOptions(device="emulator", threads=1, run_limit=90.0)
    assert (square.name, square.state) == ("square", "stored")
    (group,) = client.overflows("square")
    assert group.count == 1
    report = client.overflow_report(group.reports[0].id)
    assert report.inputs["x"].array.tolist() == [2.0**100]
