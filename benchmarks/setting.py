"""What every part of the benchmark is given."""

from dataclasses import dataclass

from tests.daemon.harness import Daemon


@dataclass(frozen=True)
class Setting:
    daemon: Daemon
    threads: int
    rounds: int
