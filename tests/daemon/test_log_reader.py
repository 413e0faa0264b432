"""Whoever reads the daemon's stderr cannot hold up the serving."""

import json
import os
import resource
import signal
import subprocess
import threading
from contextlib import closing, contextmanager

from gerund_daemon.system.backlog import Backlog
from tests.daemon.harness import PATIENCE, Daemon, importing_from, wait_until
from tests.daemon.support import fails, info_of, x_of

JSON = "log.format = 'json'"


@contextmanager
def unread_daemon(gem):
    with closing(Daemon(config=JSON)) as daemon:
        daemon.start(subprocess.PIPE)
        with daemon.process.stderr, daemon.client() as client:
            client.load(gem("double"), device="emulator")
            yield daemon, client


def log_failures(client, count):
    """Each makes a line of over 2,000 bytes."""
    for index in range(count):
        with fails("invalid_argument"):
            client.infer("double", {"x" * 2000: [1]}, request_id=str(index), timeout=PATIENCE)


def test_a_stalled_reader_is_told_how_many_lines_it_lost_and_where(gem):
    with unread_daemon(gem) as (daemon, client):
        log_failures(client, 1200)
        events = []
        while not events or events[-1]["event"] != "log_lines_dropped":
            events.append(json.loads(daemon.process.stderr.readline()))
        # More than the pipe holds is still unwritten when the daemon is told to stop.
        log_failures(client, 100)
        daemon.process.terminate()
        wait_until(lambda: not daemon.socket.exists())
        events += map(json.loads, daemon.process.stderr)
        assert daemon.process.wait(PATIENCE) == 0
    due = iter([*range(1200), *range(100)])
    for event in events:
        if event["event"] == "request_failed":
            assert int(event["request_id"]) == next(due)
        for _ in range(event.get("count", 0)):
            next(due)
    assert not list(due)
    assert events[-1]["event"] == "stopped"


def test_a_reader_that_never_reads_holds_up_neither_a_crash_nor_the_exit(gem):
    with unread_daemon(gem) as (daemon, client):
        log_failures(client, 100)
        worker = info_of(client, "double").worker_pid
        resource.prlimit(worker, resource.RLIMIT_CORE, (0, 0))
        # The worker prints its stack before it dies.
        os.kill(worker, signal.SIGSEGV)
        wait_until(lambda: info_of(client, "double").restarts)
        assert client.infer("double", x_of(3))["y"] == [6]
        assert daemon.stop() == 0


def test_what_a_worker_prints_is_logged_to_its_last_byte(gem, tmp_path):
    with Daemon(config=JSON, env=importing_from(tmp_path)) as daemon:
        (tmp_path / "sitecustomize.py").write_text(
            "import os\n"
            "os.write(1, b'a' * 200_000 + b'\\n')\n"
            "from gerund_daemon.worker.faults import log_or_exit\n"
            "log_or_exit(KeyError('bug'))\n"
            "os.write(2, b'\\nlast \\xff')\n"
            "os._exit(3)\n"
        )
        with daemon.client() as client, fails("worker_failed", "status 3"):
            client.load(gem("double"), device="emulator")
        daemon.stop()
        events = [json.loads(line) for line in daemon.log().splitlines()]
    *long, bug, last = (event for event in events if event["event"].startswith("worker_"))
    assert "".join(event["text"] for event in long) == "a" * 200_000
    assert (bug["event"], bug["exception"]) == ("worker_internal_error", "KeyError: 'bug'\n")
    assert (last["event"], last["model"], last["text"]) == ("worker_output", "double", r"last \xff")


def test_lines_that_cannot_be_written_are_counted_when_writing_works_again(tmp_path):
    os.mkfifo(path := tmp_path / "log")
    first_reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    refused = threading.Event()

    def notice(count):
        refused.set()
        return f"lost {count}\n"

    with path.open("wb") as file, Backlog(file.fileno(), notice) as backlog:
        os.close(first_reader)
        backlog.write("one\ntwo\n")
        assert refused.wait(PATIENCE)
        with path.open() as reader:
            backlog.write("three\n")
            assert {reader.readline(), reader.readline()} == {"lost 2\n", "three\n"}
