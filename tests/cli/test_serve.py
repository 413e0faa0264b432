"""`gectl serve`, as a process of its own."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import tritonclient.grpc
import tritonclient.http

from gerund_client import Client
from tests.cli import small_models
from tests.cli.gectl import gectl
from tests.daemon.harness import PATIENCE, wait_until
from tests.daemon.support import Raw, children, info_of, paused, process_state, write_model, x_of

# In namespaces of its own: the first process, and a user whom the system does not know.
CONTAINER = ["unshare", "--map-user=54321", "--map-group=54321", "--pid", "--kill-child"]


@pytest.fixture(scope="module")
def gems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gems")
    return [write_model(folder, name) for name in ("double", "square")]


@pytest.fixture
def home():
    # pytest's tmp_path can pass the 107 bytes that a socket's path may have.
    with tempfile.TemporaryDirectory(prefix="gerund-") as folder:
        Path(folder, "tmp").mkdir()
        yield Path(folder)


class Served:
    def __init__(self, home, arguments, launcher, variables):
        self.socket = home / "gerund/gerund.sock"
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "GERUND_SOCKET"))}
        places = {"HOME": home, "XDG_RUNTIME_DIR": home, "TMPDIR": home / "tmp"}
        env = kept | places | {"PYTHONDONTWRITEBYTECODE": ""} | variables
        command = [sys.executable, "-m", "gerund_client.cli", "serve", "--device", "emulator"]
        descriptor, self._log = tempfile.mkstemp(dir=home)
        self.process = subprocess.Popen(
            [*launcher, *command, *map(str, arguments)],
            env={key: str(value) for key, value in env.items() if value is not None},
            cwd=home,
            stdout=descriptor,
            stderr=descriptor,
            start_new_session=True,
        )
        os.close(descriptor)

    def output(self):
        return Path(self._log).read_text()

    def says(self, pattern):
        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.output())
            assert match or running, self.output()
            return match

        return wait_until(found)

    def address(self, front):
        return "127.0.0.1:" + self.says(rf"event={front}_ready .*port=(\d+)")[1]

    def status(self):
        return self.process.wait(PATIENCE)


@contextmanager
def serving(home, *arguments, launcher=(), **variables):
    served = Served(home, arguments, launcher, variables)
    try:
        yield served
    finally:
        served.process.kill()
        served.process.wait()


def leftovers(home):
    return list((home / "tmp").glob("gerund-*"))


def stuck_source(home):
    """Opening it waits for a writer."""
    os.mkfifo(home / "stuck.gem")
    return home / "stuck.gem"


def notices_in(home):
    notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    notices.bind(str(home / "notify"))
    notices.settimeout(PATIENCE)
    return notices


def readiness(served):
    return [
        kind.InferenceServerClient(served.address(front)).is_server_ready()
        for front, kind in (("http", tritonclient.http), ("grpc", tritonclient.grpc))
    ]


FRONTS = "--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0"


def test_it_serves_beside_another_and_drains_on_sigterm(home, gems, monkeypatch):
    arguments = *gems, *FRONTS, "--threads", 1
    with (
        notices_in(home) as notices,
        serving(home, *arguments, NOTIFY_SOCKET=home / "notify") as served,
    ):
        assert notices.recv(99) == b"READY=1"
        assert readiness(served) == [True, True]
        monkeypatch.delenv("GERUND_SOCKET", raising=False)
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(home))
        listed = [
            (m["name"], m["state"], m["options"]["threads"]) for m in gectl("list", "--json").json
        ]
        assert listed == [("double", "ready", 1), ("square", "ready", 1)]

        with serving(home, gems[1], "--name", "double") as second:
            with Client(second.says(r"reach this one with --socket (\S+)")[1]) as client:
                assert client.infer("double", x_of(3))["y"] == [9]
            # As a terminal does for Ctrl-C.
            os.killpg(second.process.pid, signal.SIGINT)
            assert second.status() == 0

        with Client() as client, Raw(served) as raw:
            with paused(info_of(client, "double").worker_pid):
                raw.infer(1, "double", x_of(3))
                raw.settle()
                served.process.terminate()
                assert notices.recv(99) == b"STOPPING=1"
                assert readiness(served) == [False, False]
            assert raw.floats(1) == [6]
        assert served.status() == 0
    assert not leftovers(home) and not served.socket.exists() and not (home / ".local").exists()


def test_it_is_not_ready_while_a_source_loads_and_can_be_stopped_then(home, gems):
    arguments = gems[0], stuck_source(home), *FRONTS
    with (
        notices_in(home) as notices,
        serving(home, *arguments, NOTIFY_SOCKET=home / "notify") as served,
    ):
        served.says("Loaded double")
        assert readiness(served) == [False, False]
        others = children(served.process.pid)
        served.process.terminate()
        assert notices.recv(99) == b"STOPPING=1"
        assert served.status() == 0
        assert not any(map(process_state, others))
    assert not leftovers(home)


def test_a_bad_source_or_a_busy_port_ends_it_with_the_reason(home, gems):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        for arguments, reason in (
            ([home / "absent.gem"], "gectl: cannot read .*absent.gem"),
            ([gems[0], "--grpc", address], f"cannot serve gRPC on {address}: Address already in"),
            ([gems[0], gems[0]], "are both called 'double'; give each a --name"),
        ):
            with serving(home, *arguments) as served:
                assert served.status() == 1
                assert re.search(reason, served.output()), served.output()
                assert not re.search("Traceback|event=ready", served.output())
    assert not leftovers(home)
    assert "once for each" in gectl("serve", *gems, "--name", "one", status=2).err


def test_it_works_as_a_containers_first_process_and_with_no_home(home):
    if not shutil.which("unshare") or subprocess.run([*CONTAINER, "true"]).returncode:
        pytest.skip("this user may not make namespaces")
    source = small_models.affine(home / "affine.onnx")
    with serving(home, source, launcher=CONTAINER, HOME=None, GERUND_CACHE_DIR=None) as served:
        served.says("event=ready")
        with Client(served.socket) as client:
            assert client.infer("affine", x_of([1, 2, 3]))["y"].tolist() == [[3, 5, 7]]
        (first,) = children(served.process.pid)
        assert re.search(r"NSpid:.*\t1\n", Path(f"/proc/{first}/status").read_text())
        os.kill(first, signal.SIGTERM)
        assert served.status() == 0
        assert "event=stopped" in served.output()
    assert not (home / "~").exists()
