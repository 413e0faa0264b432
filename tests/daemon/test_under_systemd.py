import shutil
import signal
import socket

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

        for depth, config in ((5, "max_queue_depth = 5"), (5, "max_queue_dept = 6")):
            daemon.config.write_text(f"[limits]\n{config}")
            daemon.process.send_signal(signal.SIGHUP)
            assert next_notice(notices).startswith("RELOADING=1\nMONOTONIC_USEC=")
            assert next_notice(notices) == "READY=1"
            assert client.status()["limits"]["max_queue_depth"] == depth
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
