"""A real daemon on a private socket, for any test."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gerund_client import Client, GerundError

PATIENCE = 60


def wait_until(condition, patience=PATIENCE):
    """The condition's first true value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def importing_from(folder):
    """The environment in which Python looks in the folder first."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


class Daemon:
    """`with Daemon() as daemon:` starts gerundd, and afterwards stops it and removes its files."""

    def __init__(self, *arguments, config="", env=None, launcher=(), spare_worker=False):
        # pytest's tmp_path can pass the 107 bytes that a socket's path may have.
        self.folder = Path(tempfile.mkdtemp(prefix="gerund-"))
        self.socket = self.folder / "gerund.sock"
        self.state_dir = self.folder / "state"
        self.config = self.folder / "gerund.toml"
        # A spare costs each test a process, and comes and goes while descriptors are counted.
        self.config.write_text(config if spare_worker else f"spare_worker = false\n{config}")
        self.command = [
            *(sys.executable, "-m", "gerund_daemon"),
            *("--socket", str(self.socket), "--state-dir", str(self.state_dir)),
            *("--config", str(self.config), *map(str, arguments)),
        ]
        self.launcher = list(launcher)
        # Without cached bytecode, which any installation has, each worker starts 0.3 s later.
        self.env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (env or {})
        self.process = None
        self._earlier_log = ""

    @property
    def pid(self):
        return self.process.pid

    def client(self):
        return Client(self.socket)

    def log(self):
        return (self.folder / "log").read_text()

    def port_of(self, front):
        """From this process's part of the log, which may come after its socket answers."""
        pattern = re.compile(rf"event={front}_ready .*port=(\d+).*\n")
        return int(wait_until(lambda: pattern.search(self.log(), len(self._earlier_log)))[1])

    def spawn(self, stderr=None):
        with (self.folder / "log").open("a") as log:
            self._earlier_log = self.log()
            command = self.launcher + self.command
            self.process = subprocess.Popen(command, stderr=stderr or log, env=self.env)

    def start(self, stderr=None):
        self.spawn(stderr)
        wait_until(self._answers)

    def stop(self, signal_number=signal.SIGTERM):
        """The exit status."""
        self.process.send_signal(signal_number)
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()

    def kill(self):
        self.stop(signal.SIGKILL)

    def close(self):
        try:
            if self.process:
                self.stop()
        finally:
            shutil.rmtree(self.folder)

    def _answers(self):
        assert self.process.poll() is None, f"gerundd exited:\n{self.log()}"
        try:
            with self.client() as client:
                return client.status()
        except GerundError:
            return None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()
