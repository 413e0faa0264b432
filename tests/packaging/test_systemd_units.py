"""The unit files, as systemd's own tools judge them. Nothing is installed."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from gerund.wire.address import SYSTEM_SOCKET, user_socket
from gerund_daemon.system.settings import Flags, read_settings

SYSTEMD = Path(__file__).parents[2] / "systemd"
needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed"
)
SETUPS = [("system", []), ("system", ["gpu.conf", "network.conf"]), ("user", [])]


def analyze(*arguments, folder=None):
    return subprocess.run(
        ["systemd-analyze", *arguments],
        env={"XDG_RUNTIME_DIR": str(folder), "HOME": str(folder), "PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )


def staged(folder, scope, drop_ins):
    """A copy of the units that starts this environment's gerundd."""
    shutil.copytree(SYSTEMD / scope, folder, dirs_exist_ok=True)
    service = folder / "gerund.service"
    gerundd = Path(sys.executable).with_name("gerundd")
    service.write_text(re.sub(r"=\S+/gerundd\b", f'="{gerundd}"', service.read_text()))
    (folder / "gerund.service.d").mkdir()
    for name in drop_ins:
        shutil.copy(SYSTEMD / "drop-ins" / name, folder / "gerund.service.d")
    return service


def values(unit, key):
    return re.findall(f"^{key}=(.*)$", (SYSTEMD / unit).read_text(), re.MULTILINE)


def system_calls(names):
    """The calls that names and @groups stand for."""
    listed = analyze("syscall-filter").stdout
    groups = dict(re.findall(r"^(@\S+)\n((?:    .*\n)+)", listed, re.MULTILINE))

    def expand(name):
        if not name.startswith("@"):
            return {name}
        members = re.findall(r"^    ([^#\s]+)$", groups[name], re.MULTILINE)
        return set().union(*map(expand, members))

    return set().union(*map(expand, names))


@pytest.mark.parametrize("scope", ["system", "user"])
def test_a_reload_checks_the_settings_that_the_daemon_was_started_with(scope):
    (start,) = values(f"{scope}/gerund.service", "ExecStart")
    reload = values(f"{scope}/gerund.service", "ExecReload")
    assert reload == [f"{start} --check", "kill -HUP $MAINPID"]


@needs_systemd
@pytest.mark.parametrize(("scope", "drop_ins"), SETUPS)
def test_verify_is_clean(tmp_path, scope, drop_ins):
    service = staged(tmp_path, scope, drop_ins)
    units = [service, service.with_suffix(".socket")]
    finished = analyze(f"--{scope}", "verify", *units, folder=tmp_path)
    assert (finished.returncode, finished.stdout + finished.stderr) == (0, "")


@needs_systemd
@pytest.mark.parametrize("drop_ins", [[], ["gpu.conf", "network.conf"]])
def test_exposure_is_low(tmp_path, drop_ins):
    report = analyze("security", "--offline=true", staged(tmp_path, "system", drop_ins)).stdout
    assert float(re.search(r"Overall exposure level.*: (\d+\.\d)", report)[1]) <= 2.5


@needs_systemd
@pytest.mark.parametrize("unit", ["system/gerund.service", "user/gerund.service"])
def test_the_hardening_leaves_what_workers_need(unit):
    allowed = set()
    for rule in values(unit, "SystemCallFilter"):
        calls = system_calls(rule.removeprefix("~").split())
        allowed = allowed - calls if rule.startswith("~") else allowed | calls
    assert {"mprotect", "memfd_create", "sched_setaffinity", "sched_getaffinity"} <= allowed
    assert {"mbind", "prlimit64", "prctl", "fallocate", "flock", "pidfd_open", "sendmsg"} <= allowed
    assert not {"ptrace", "mount", "setuid"} & allowed
    assert "AF_NETLINK" in values(unit, "RestrictAddressFamilies")[0].split()
    for key in ("MemoryDenyWriteExecute", "PrivateUsers", "ProcSubset", "PrivateNetwork"):
        assert values(unit, key) == []
    assert (values(unit, "KillMode"), values(unit, "OOMPolicy")) == (["mixed"], ["continue"])


def test_the_units_listen_where_clients_look(monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", "%t")
    assert values("system/gerund.socket", "ListenStream") == [str(SYSTEM_SOCKET)]
    assert values("user/gerund.socket", "ListenStream") == [str(user_socket())]


def test_the_example_settings_are_accepted_with_every_line_switched_on(tmp_path):
    text = (SYSTEMD / "gerund.toml").read_text()
    (admins,) = tomllib.loads(text)["access"]["admin"]
    assert f"\ng {admins.removeprefix('@')} " in (SYSTEMD / "sysusers.conf").read_text()
    text = re.sub(r"^# (\w+ = )", r"\1", text, flags=re.MULTILINE)
    text = text.replace(admins, "@0").replace("/etc/gerund", str(tmp_path))
    for name in ("admin", "infer"):
        (tmp_path / f"{name}.token").write_text(f"the-{name}-token-for-tests")
    (tmp_path / "gerund.toml").write_text(text)
    settings = read_settings(Flags(config=tmp_path / "gerund.toml"))
    assert settings.http.infer_token == "the-infer-token-for-tests"
    assert settings.access.admin.gids == {0}
