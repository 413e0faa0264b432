import os
import subprocess
import sysconfig
from pathlib import Path

SCRIPTS = Path(sysconfig.get_path("scripts"))


def mpiexec(count, *command):
    """What the ranks printed, which all have to succeed."""
    done = subprocess.run(
        [SCRIPTS / "mpiexec", "-n", str(count), *map(str, command)],
        capture_output=True,
        text=True,
        timeout=240,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"UCX_TLS": "sm,self"},
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def devices(kind, count):
    return ",".join(f"{kind}:{rank}" for rank in range(count))
