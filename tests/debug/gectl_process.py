"""`gectl` commands that keep running, in a process of their own."""

import subprocess
import sys

from tests.cli.gectl import strict_json


def gectl_command(daemon, *arguments):
    words = [*arguments, "--socket", daemon.socket]
    return [sys.executable, "-m", "gerund_client.cli", *map(str, words)]


class Watching:
    """Entering returns once the command has subscribed."""

    def __init__(self, daemon, *arguments):
        self._command, self._env = gectl_command(daemon, *arguments), daemon.env

    def next(self):
        return strict_json(self.process.stdout.readline())

    def text(self):
        """What it prints until it exits, which must be with status 0."""
        text = self.process.stdout.read()
        assert self.process.wait(60) == 0, self.process.stderr.read()
        return text

    def rest(self):
        return [strict_json(line) for line in self.text().splitlines()]

    def __enter__(self):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            self._command, stdout=pipe, stderr=pipe, text=True, env=self._env
        )
        first = self.process.stderr.readline()
        assert first.startswith(("watching", "waiting")), first + self.process.stderr.read()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
