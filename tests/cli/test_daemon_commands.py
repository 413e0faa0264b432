"""The commands that talk to a daemon."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.cli import small_models
from tests.cli.gectl import gectl
from tests.daemon.harness import Daemon, wait_until

GECTL = [sys.executable, "-m", "gerund_client.cli"]


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as daemon, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GERUND_SOCKET", str(daemon.socket))
        gectl("load", small_models.affine(daemon.folder / "affine.onnx"))
        yield daemon


def test_a_models_life(daemon, tmp_path):
    model = small_models.affine(tmp_path / "triple.onnx", factor=3)
    options = "--device emulator --threads 1 --max-batch 4 --max-batch-delay 0 --run-limit 90"
    flags = "--reject-non-finite --no-save-inputs --no-guard -O0"
    loaded = gectl("load", model, "--name", "m", *options.split(), *flags.split(), "--json").json
    wanted = {
        **{"device": "emulator", "threads": 1, "max_batch": 4, "max_batch_delay": 0},
        **{"run_limit": 90, "reject_non_finite": True, "save_inputs": False, "guard": False},
    }
    assert wanted.items() <= loaded["options"].items()
    assert ["m", "ready", "emulator"] in [row.split()[:3] for row in gectl("list").out.splitlines()]
    assert "up to 4 rows" in gectl("inspect", "m").out

    gectl("unload", "m", "--keep")
    assert "stored but not loaded" in gectl("infer", "m", "--random", status=1).err
    assert "--stored takes" in gectl("load", "--stored", "m", "--threads", 2, status=2).err
    gectl("load", "--stored", "m")

    np.savez(tmp_path / "in.npz", x=[[1, 2, 3]])
    gectl("infer", "m", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["y"].tolist() == [[4, 7, 10]]
    gectl("unload", "m")
    assert [model["name"] for model in gectl("list", "--json").json] == ["affine"]
    assert gectl("unload", "m", "--json", status=1).json["error"]["code"] == "not_found"


def test_load_waits_for_a_daemon_that_is_still_starting(daemon):
    late = daemon.folder / "late.sock"
    timer = threading.Timer(0.2, late.symlink_to, [daemon.socket])
    timer.start()
    error = gectl("load", "--stored", "absent", "--socket", late, "--json", status=1).json["error"]
    timer.join()
    assert error["code"] == "not_found"


def test_the_socket_option_stands_before_or_after_the_command(daemon, monkeypatch, tmp_path):
    monkeypatch.setenv("GERUND_SOCKET", str(tmp_path / "absent"))
    assert gectl("--socket", daemon.socket, "status", "--json").json["pid"] == daemon.pid
    assert gectl("--json", "status", "--socket", daemon.socket).json["pid"] == daemon.pid


def test_infer_warns_when_the_guard_trips(daemon, tmp_path):
    (path := tmp_path / "x.json").write_text("[[3e38, 0, 0]]")
    outcome = gectl("infer", "affine", "-i", path, "--request-id", "r-1", "--json")
    assert outcome.json["outputs"]["y"]["data"] == [["Infinity", 1, 1]]
    assert outcome.json["request_id"] == "r-1"
    assert "gectl overflow affine" in outcome.err
    assert gectl("infer", "affine", "--random").err == ""


def test_inspect_plans_a_loaded_model(daemon):
    shown = gectl("inspect", "affine", "--plan", "--shape", "x=5x3").out
    assert "2 tasks, 1 stream, 0 events" in shown
    assert "float32[5, 3]" in shown


def test_bench_sends_what_it_reports(daemon):
    def served():
        return gectl("list", "--json").json[0]["requests"]

    before = served()
    result = gectl("bench", "affine", "-c", 3, "-n", 50, "--warmup", 0, "--json").json
    assert (result["requests"], result["failures"]) == (50, {})
    assert served() - before == 50 + 3  # Each client warms up once.
    assert result["throughput"] == pytest.approx(50 / result["seconds"])
    assert 0 < result["compute"]["p50"] < result["latency"]["p50"] <= result["latency"]["p99"]
    assert "requests/s" in gectl("bench", "affine", "-d", 0.05, "--warmup", 0).out
    assert "'x'" in gectl("bench", "affine", "--shape", "x=1x4", status=1).err


def test_status_shows_why_a_worker_restarted(daemon):
    os.kill(gectl("list", "--json").json[0]["worker_pid"], signal.SIGKILL)
    wait_until(lambda: gectl("list", "--json").json[0]["restarts"])
    gectl("infer", "affine", "--random")
    shown = gectl("status", "--limits").out
    assert "Last error of affine" in shown
    assert "killed by signal 9" in shown
    assert "max_queue_depth" in shown


def test_list_imports_nothing_heavy(daemon):
    command = [sys.executable, "-X", "importtime", *GECTL[1:], "list"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "affine" in finished.stdout
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "onnx", "trio", "llvmlite", "rich"}


def test_ctrl_c_is_quiet(daemon):
    before = gectl("list", "--json").json[0]["requests"]
    with subprocess.Popen(
        [*GECTL, "bench", "affine", "-c", "2", "-d", "600"],
        stderr=subprocess.PIPE,
    ) as bench:
        wait_until(lambda: gectl("list", "--json").json[0]["requests"] > before + 10)
        bench.send_signal(signal.SIGINT)
        assert (bench.stderr.read().strip(), bench.wait()) == (b"", 130)


def test_bash_completes_commands_options_and_models(daemon):
    script = """
        eval "$(gectl completion bash)"
        try() {
            COMP_WORDS=(gectl "$@") COMP_CWORD=$# COMPREPLY=()
            _gectl_completion gectl
            echo "${COMPREPLY[*]}"
        }
        try in
        try unload --k
        try unload a
        try --socket "$GERUND_SOCKET.absent" unload a
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    finished = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert finished.stdout.splitlines() == ["inspect infer", "--keep", "affine", ""]
    assert finished.stderr == ""
