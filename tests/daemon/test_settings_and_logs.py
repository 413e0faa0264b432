import json
import os
import re
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import structlog

from gerund_daemon.system.logs import configure_logging
from gerund_daemon.system.settings import Flags, Limits, Log, read_settings
from tests.daemon.support import fails


@pytest.fixture
def read(tmp_path):
    def read(text, **flags):
        (tmp_path / "gerund.toml").write_text(text)
        return read_settings(Flags(config=tmp_path / "gerund.toml", **flags))

    return read


def test_flags_beat_the_file_which_beats_the_defaults(read, tmp_path):
    (tmp_path / "token").write_text("s3cret\n")
    text = f"""
        socket = "/a"
        state_dir = "/b"
        limits.io_timeout = 3
        http.token_file = "{tmp_path}/token"
    """
    settings = read(text, socket=Path("/c"))
    assert (settings.socket, settings.state_dir) == (Path("/c"), Path("/b"))
    assert settings.limits == Limits(io_timeout=3.0)
    assert (settings.http.address, settings.http.token) == (None, "s3cret")
    assert "s3cret" not in repr(settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sokcet = 1", "unknown key 'sokcet'; did you mean 'socket'"),
        ("[limits]\nmax_thread = 1", "unknown key 'limits.max_thread'"),
        ("[limits]\nmax_threads = true", "'max_threads' must be of type int"),
        ("[limits]\nio_timeout = nan", "limits.io_timeout must be above 0"),
        ("limits = 3", "'limits'"),
        ("socket_mode = 660", "socket_mode must be octal"),
        ("[log]\nlevel = 'loud'", "log.level"),
        ("[access]\nadmin = ['@no-such-group']", "@no-such-group"),
        ("[http]\ntoken_file = '/no/such/file'", "/no/such/file"),
        ("[limits", "gerund.toml"),
    ],
)
def test_a_bad_setting_is_named(read, text, message):
    with fails("invalid_argument", re.escape(message)):
        read(text)


@pytest.mark.parametrize("saved", ["s3cret", "\ufeffs3cret\r\n", "\n s3cret\t\n\n"])
def test_a_token_reads_the_same_however_its_file_was_saved(read, tmp_path, saved):
    (tmp_path / "token").write_bytes(saved.encode())
    assert read(f'\ufeffhttp.token_file = "{tmp_path}/token"\r\n').http.token == "s3cret"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("\ufeff\n".encode(), "is empty"),
        (b"one\ntwo\n", "has several lines"),
        ("s3cret".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_token_file_that_no_client_could_match_is_named(read, tmp_path, saved, message):
    (tmp_path / "token").write_bytes(saved)
    with fails("invalid_argument", re.escape(f"{tmp_path}/token {message}")):
        read(f'http.token_file = "{tmp_path}/token"')


def test_every_limit_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    assert [limit.name for limit in fields(Limits) if f"`{limit.name}`" not in manual] == []


def test_the_journal_gets_a_priority_and_one_line_per_event(capfd, monkeypatch):
    status = os.fstat(sys.stderr.fileno())
    monkeypatch.setenv("JOURNAL_STREAM", f"{status.st_dev}:{status.st_ino}")
    try:
        configure_logging(Log(format="json"))
        structlog.get_logger().debug("hidden")
        structlog.get_logger().error("failed", request_id="a\nb")
    finally:
        structlog.reset_defaults()
    (line,) = capfd.readouterr().err.splitlines()
    assert line[:3] == "<3>"
    assert json.loads(line[3:]) == {"level": "error", "event": "failed", "request_id": "a\nb"}
