import json
import resource
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from gerund.wire.models import ModelOptions
from tests.daemon.harness import PATIENCE, Daemon, wait_until
from tests.daemon.support import Raw, fails, info_of, paused, process_state, x_of

OPTIONS = {"device": "emulator", "threads": 1, "guard": False, "run_limit": 77.0}


def record_of(daemon, name):
    return daemon.state_dir / "models" / f"{name}.json"


def file_of(daemon, name):
    return daemon.state_dir / "files" / json.loads(record_of(daemon, name).read_text())["file"]


def refusal(command):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1 and ended.stderr.count("\n") == 1, ended.stderr
    return ended.stderr


def test_what_was_acknowledged_survives_kill_9(gem):
    with Daemon() as daemon, daemon.client() as client:
        worker = client.load(gem("double"), **OPTIONS).worker_pid
        for name, keep_stored in (("gone", False), ("shelved", True)):
            client.load(gem("square"), name=name, device="emulator")
            client.unload(name, keep_stored=keep_stored)
        # A stopped worker cannot notice anything by itself.
        with paused(worker):
            daemon.kill()
            wait_until(lambda: process_state(worker) is None)
        with fails("unavailable"):
            client.list()
        (orphan := daemon.state_dir / "files" / "half-uploaded.gem").write_bytes(b"GEM")
        daemon.start()

        assert client.infer("double", x_of(3))["y"] == [6]
        assert {i.name: i.state for i in client.list()} == {"double": "ready", "shelved": "stored"}
        assert info_of(client, "double").options == ModelOptions(**OPTIONS)
        assert not orphan.exists()
        with fails("not_found", "stored but not loaded"):
            client.infer("shelved", x_of(3))
        client.load_stored("shelved")
        assert client.infer("shelved", x_of(3))["y"] == [9]
        for path in [daemon.state_dir, *daemon.state_dir.rglob("*"), daemon.socket]:
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_damaged_models_fail_alone_and_nothing_is_destroyed(gem):
    with Daemon() as daemon, daemon.client() as client:
        client.load(gem("double"), device="emulator")
        daemon.stop()
        good, record = (
            file_of(daemon, "double"),
            json.loads(record_of(daemon, "double").read_text()),
        )
        (flipped := good.with_name("flipped.gem")).write_bytes(
            good.read_bytes().replace(b"Add", b"Sub")
        )
        record_of(daemon, "flipped").write_text(json.dumps(record | {"file": flipped.name}))
        record_of(daemon, "garbled").write_text("{")
        (unclaimed := good.with_name("garbled.gem")).write_bytes(good.read_bytes())
        daemon.start()

        # The client finds its connection dead, and makes another within this call.
        assert client.infer("double", x_of(3))["y"] == [6]
        for name in ("flipped", "garbled"):
            with fails("invalid_model", f"{name}.*failed to start"):
                client.infer(name, x_of(3))
            assert info_of(client, name).state == "failed"
        with fails("invalid_model", "cannot be kept stored"):
            client.unload("garbled", keep_stored=True)
        assert flipped.exists() and unclaimed.exists() and record_of(daemon, "garbled").exists()
        client.load(gem("square"), name="garbled", device="emulator")
        client.unload("flipped")
        assert client.infer("garbled", x_of(3))["y"] == [9]
        assert not flipped.exists()


def test_no_damaged_side_file_stops_the_daemon_from_starting():
    daemon = Daemon()
    state = shutil.copytree(Path(__file__).with_name("version_1") / "state", daemon.state_dir)
    counts = state / "overflows" / "counts.json"
    counts.write_text(counts.read_text().replace('"count": 1', '"count": null'))
    (state / "format").write_bytes("\ufeff1\r\n".encode())
    (state / "models" / ".left.json.tmp").mkdir()
    (state / "models" / "deep.json").write_text("[" * 100_000)
    (state / "models" / "folder.json").mkdir()
    double = state / "models" / "double.json"
    double.write_text("\ufeff" + double.read_text())
    with daemon, daemon.client() as client:
        assert client.infer("double", x_of(3))["y"] == [6]
        assert [group.count for group in client.overflows("square")] == [1]
        assert info_of(client, "deep").state == info_of(client, "folder").state == "failed"


def test_a_full_disk_fails_the_load_cleanly(daemon, client, raw):
    before = resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    with fails("resource_exhausted", "cannot store the model"):
        raw.call("load", model="big", size=2 << 20)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, before)
    assert client.list() == list((daemon.state_dir / "files").iterdir()) == []


@pytest.mark.parametrize(
    ("own", "shared"), [("--socket", "state folder"), ("--state-dir", "socket")]
)
def test_a_second_daemon_refuses_to_start(daemon, own, shared):
    assert f"another gerundd is using the {shared}" in refusal(
        [*daemon.command, own, str(daemon.folder / "other")]
    )
    assert daemon.client().status()["pid"] == daemon.pid


@pytest.mark.parametrize(
    ("name", "reason"), [("gerund.toml", "is not a socket"), ("s" * 108, "at most 107 bytes")]
)
def test_a_path_that_cannot_be_a_socket_is_refused_untouched(daemon, name, reason):
    before = set(daemon.folder.iterdir())
    assert reason in refusal([*daemon.command, "--socket", str(daemon.folder / name)])
    assert set(daemon.folder.iterdir()) == before


def test_a_newer_state_folder_is_refused_untouched():
    daemon = Daemon()
    (daemon.state_dir / "files").mkdir(parents=True)
    (precious := daemon.state_dir / "files" / "a.gem").write_text("weights")
    (daemon.state_dir / "format").write_text("2\n")
    try:
        message = refusal(daemon.command)
        assert "format '2'" in message and "format 1" in message
        assert precious.exists()
    finally:
        daemon.close()


def test_stopping_drains_then_leaves_nothing_behind(gem):
    with Daemon() as daemon, daemon.client() as client, Raw(daemon) as raw:
        worker = client.load(gem("double"), device="emulator").worker_pid
        with paused(worker):
            raw.infer(1, "double", x_of(1))
            raw.infer(2, "double", x_of(2))
            raw.settle()
            daemon.process.send_signal(signal.SIGTERM)
            wait_until(lambda: "event=stopping" in daemon.log())
            with fails("unavailable", "stopping"):
                client.infer("double", x_of(3))
            with daemon.client() as newcomer:
                assert newcomer.status(timeout=PATIENCE)["models"][0]["queued"] == 1
        assert (raw.floats(1), raw.floats(2)) == ([2], [4])
        assert daemon.process.wait(PATIENCE) == 0
        assert process_state(worker) is None
        assert not daemon.socket.exists()
