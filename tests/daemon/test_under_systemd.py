import shutil
import signal
import socket
import subprocess

import pytest

from tests.daemon.harness import PATIENCE, Daemon, wait_until
from tests.daemon.support import x_of

ACTIVATE = shutil.which("systemd-socket-activate")


def next_notice(notices, *, skip="WATCHDOG=1"):
    while (notice := notices.recv(4096).decode()) == skip:
        pass
    return notice


@pytest.mark.skipif(not ACTIVATE, reason="systemd-socket-activate is not installed")
def test_activation_readiness_watchdog_reload_and_stop(gem):
    daemon = Daemon()
    notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    notices.bind(str(daemon.folder / "notify"))
    notices.settimeout(PATIENCE)
    passed = [f"NOTIFY_SOCKET={daemon.folder}/notify", "WATCHDOG_USEC=1500000", "PYTHONPATH"]
    daemon.launcher = [ACTIVATE, f"--listen={daemon.socket}", *(f"--setenv={v}" for v in passed)]
    with daemon, notices, daemon.client() as client:
        assert next_notice(notices) == "READY=1"
        assert [next_notice(notices, skip=None) for _ in range(2)] == ["WATCHDOG=1"] * 2

        for is_bad, config in enumerate(("max_queue_depth = 5", "max_queue_dept = 6")):
            daemon.config.write_text(f"[limits]\n{config}")
            check = subprocess.run([*daemon.command, "--check"], capture_output=True, text=True)
            assert (check.returncode, "unknown key" in check.stderr) == (is_bad, is_bad)
            daemon.process.send_signal(signal.SIGHUP)
            assert next_notice(notices).startswith("RELOADING=1\nMONOTONIC_USEC=")
            ready, status = next_notice(notices).split("\n")
            assert (ready, "reload failed" in status) == ("READY=1", is_bad)
            assert client.status()["limits"]["max_queue_depth"] == 5
        wait_until(lambda: "unknown key 'limits.max_queue_dept'" in daemon.log())

        client.load(gem("double"), device="emulator")
        assert client.infer("double", x_of(2))["y"] == [4]
        notices.setblocking(False)
        with pytest.raises(BlockingIOError):
            next_notice(notices)
        notices.settimeout(PATIENCE)
        assert daemon.stop() == 0
        assert next_notice(notices) == "STOPPING=1"
        assert daemon.socket.exists(), "the socket is systemd's to remove"
