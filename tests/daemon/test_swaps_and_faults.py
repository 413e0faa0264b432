import os
import signal
from datetime import datetime

import numpy as np
import pytest
import trio

from gerund_client import AsyncClient
from tests.daemon.harness import PATIENCE, Daemon, importing_from, wait_until
from tests.daemon.support import Raw, fails, info_of, limited, paused, process_state, x_of

CONFIG = "[limits]"
MODELS = {"double": {}}


async def test_a_swap_fails_no_request(daemon, gem):
    answers = [[] for _ in range(3)]

    async def keep_asking(seen):
        while 9 not in seen:
            seen.append((await client.infer("m", x_of(3)))["y"].item())
            await trio.sleep(0.005)

    async with AsyncClient(daemon.socket) as client:
        old = await client.load(gem("double"), name="m", device="emulator")
        async with trio.open_nursery() as nursery:
            for seen in answers:
                nursery.start_soon(keep_asking, seen)
            new = await client.load(gem("square"), name="m", device="emulator")
            assert (await client.infer("m", x_of(3)))["y"] == [9]
        assert all(set(seen) == {6, 9} for seen in answers)
        assert new.checksum != old.checksum
        wait_until(lambda: process_state(old.worker_pid) is None)
        await client.unload("m")


def test_a_question_to_a_model_that_is_swapped_meanwhile_is_answered(daemon, client, gem):
    old = client.load(gem("double"), name="asked", device="emulator")
    with Raw(daemon) as raw, paused(old.worker_pid):
        raw.send({"id": 1, "op": "inspect", "model": "asked"})
        new = client.load(gem("square"), name="asked", device="emulator")
        os.kill(old.worker_pid, signal.SIGKILL)
        assert raw.reply(1).header["result"]["model"]["checksum"] == new.checksum
    client.unload("asked")


def test_an_endless_loop_ends_when_nobody_waits_for_it(daemon, client, gem):
    def passes(count):
        return x_of(0) | {"n": np.array(count)}

    worker = client.load(gem("count"), device="emulator").worker_pid
    with Raw(daemon) as raw:
        raw.infer(1, "count", passes(2**62), timeout=0.05)
        assert raw.error(1)[0] == "deadline_exceeded"
        raw.infer(2, "count", passes(2**62))
        raw.infer(3, "count", passes(3))
        raw.send({"id": 2, "op": "cancel"})
        assert raw.floats(3) == [3]
        raw.infer(4, "count", passes(2**62))
        raw.settle()
    assert client.infer("count", passes(200), timeout=PATIENCE)["y"] == [200]
    assert info_of(client, "count").worker_pid == worker
    client.unload("count")


def test_a_failed_load_keeps_the_old_model_and_leaves_no_file(daemon, client, gem, tmp_path):
    before = info_of(client, "double")
    (cut := tmp_path / "cut.gem").write_bytes(gem("square").read_bytes()[:-20])
    with fails("invalid_model", "truncated"):
        client.load(cut, name="double")
    assert info_of(client, "double").worker_pid == before.worker_pid
    assert client.infer("double", x_of(3))["y"] == [6]
    wait_until(lambda: len(list((daemon.state_dir / "files").iterdir())) == 1)


def test_an_abandoned_upload_leaves_nothing(daemon):
    files = daemon.state_dir / "files"
    with Raw(daemon) as raw:
        raw.send({"id": 1, "op": "load", "model": "half", "size": 1000})
        assert raw.receive().header["item"] == {"offset": 0, "size": 1000}
        assert len(list(files.iterdir())) == 2
    wait_until(lambda: len(list(files.iterdir())) == 1)


def test_unload_finishes_accepted_requests_and_takes_no_more(daemon, client, gem):
    worker = client.load(gem("square"), device="emulator").worker_pid
    with Raw(daemon) as raw:
        with paused(worker):
            raw.infer(1, "square", x_of(2))
            raw.infer(2, "square", x_of(3))
            raw.send({"id": 3, "op": "unload", "model": "square"})
            wait_until(lambda: len(client.list()) == 1)
            raw.infer(4, "square", x_of(4))
            assert raw.error(4)[0] == "not_found"
        assert [raw.receive().header.keys() - {"id"} for _ in range(3)] == [{"result"}] * 3
    assert process_state(worker) is None


def test_a_crash_fails_only_the_running_request(daemon, client):
    worker = info_of(client, "double").worker_pid
    with Raw(daemon) as raw, paused(worker):
        raw.infer(1, "double", x_of(1))
        raw.infer(2, "double", x_of(2))
        raw.settle()
        os.kill(worker, signal.SIGKILL)
        code, message = raw.error(1)
        assert code == "worker_failed" and "signal 9" in message
        assert raw.floats(2) == [4]
    info = info_of(client, "double")
    assert (info.state, info.restarts, info.last_error) == ("ready", 1, message)
    assert info.worker_pid != worker


def test_a_run_past_its_limit_is_ended_while_other_models_serve(daemon, client, gem):
    worker = client.load(gem("square"), device="emulator", run_limit=0.5).worker_pid
    with Raw(daemon) as raw, paused(worker):
        raw.infer(1, "square", x_of(1))
        assert client.infer("double", x_of(3))["y"] == [6]
        code, message = raw.error(1)
        assert code == "worker_failed" and "run limit of 0.5 s" in message
        assert process_state(worker) is None
    assert client.infer("square", x_of(3))["y"] == [9]
    client.unload("square")


@pytest.mark.parametrize("busy", [False, True])
def test_a_stopped_worker_is_replaced(daemon, client, raw, busy):
    before = info_of(client, "double")
    with paused(before.worker_pid):
        if busy:
            raw.infer(1, "double", x_of(1))
            raw.settle()
        with limited(daemon, stopped_timeout=0.2):
            wait_until(lambda: info_of(client, "double").restarts == before.restarts + 1)
    assert process_state(before.worker_pid) is None
    assert "stopped by a signal" in info_of(client, "double").last_error
    if busy:
        assert raw.error(1)[0] == "worker_failed"
    assert client.infer("double", x_of(3))["y"] == [6]


def test_a_worker_in_a_long_run_is_not_taken_for_stopped(daemon, client, gem):
    client.load(gem("count"), device="emulator")
    with limited(daemon, stopped_timeout=0.2), fails("deadline_exceeded"):
        client.infer("count", {"n": np.array(2**62), **x_of(0)}, timeout=2.5)
    assert info_of(client, "count").restarts == 0
    client.unload("count")


def test_a_worker_that_cannot_start_is_retried_until_it_can(gem, tmp_path):
    with Daemon(env=importing_from(tmp_path)) as daemon, daemon.client() as client:
        worker = client.load(gem("double"), device="emulator").worker_pid
        (broken := tmp_path / "sitecustomize.py").write_text("import os; os._exit(3)")
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: daemon.log().count("event=model_failed") >= 3)
        with fails("unavailable", "exited with status 3"):
            client.infer("double", x_of(1))
        broken.unlink()
        wait_until(lambda: info_of(client, "double").state == "ready")
        events = [line for line in daemon.log().splitlines() if "event=model_failed" in line]
        times = [datetime.fromisoformat(line.split()[0].removeprefix("time=")) for line in events]
        assert (times[2] - times[0]).total_seconds() >= 0.1 + 0.2

        # An upgrade under the running daemon: new workers refuse, and the old one serves on.
        (installed := tmp_path / "gerund-9.9.dist-info").mkdir()
        (installed / "METADATA").write_text("Name: gerund\nVersion: 9.9\n")
        with fails("version_mismatch", f"Gerund {client.status()['version']} .* Gerund 9.9"):
            client.load(gem("square"), name="double")
        assert client.infer("double", x_of(3))["y"] == [6]
