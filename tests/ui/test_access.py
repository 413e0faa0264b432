"""Who gets the page."""

import socket
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.cli.gectl import gectl
from tests.daemon.harness import PATIENCE, wait_until
from tests.ui.browser import Ui

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "Z2VydW5kZ2VydW5kMTIzNA==",
}


def get(url, **headers):
    parts = urlsplit(url)
    connection = HTTPConnection(parts.hostname, parts.port, timeout=PATIENCE)
    try:
        connection.request("GET", parts.path, headers=headers)
        return connection.getresponse()
    finally:
        connection.close()


@pytest.mark.parametrize("path", ["", "main.js", "plotly.js", "tensor", "report", "comparison"])
def test_nothing_is_shown_without_the_token(ui, path):
    origin, token, _ = ui.url.rsplit("/", 2)
    assert len(token) >= 32
    for wrong in ("", f"{token[:-1]}/", f"{token}x/", "%C3%A9/"):
        assert get(f"{origin}/{wrong}{path}").status == 403


@pytest.mark.parametrize(
    ("host", "origin", "is_let_in"),
    [
        ("127.0.0.1:1", "http://127.0.0.1:1", True),
        ("localhost:9000", "http://localhost:9000", True),
        ("localhost:9000", "http://localhost:9001", False),
        ("localhost:9000", "null", False),
        ("other.invalid", "http://other.invalid", False),
        ("localhost.other.invalid", "http://localhost.other.invalid", False),
    ],
)
def test_host_and_origin_must_be_its_own_on_any_port(ui, host, origin, is_let_in):
    named = {"Host": host, "Origin": origin}
    assert get(ui.url, **named).status == (200 if is_let_in else 403)
    assert get(f"{ui.url}socket", **named, **UPGRADE).status == (101 if is_let_in else 403)


def test_the_socket_needs_an_origin_and_the_token(ui):
    origin = ui.url.rsplit("/", 2)[0]
    assert get(f"{ui.url}socket", **UPGRADE).status == 403
    assert get(f"{origin}/socket", Origin=origin, **UPGRADE).status == 403


def test_it_listens_on_loopback_alone_and_keeps_its_address_to_itself(ui):
    port = urlsplit(ui.url).port
    tables = (Path(f"/proc/net/{name}") for name in ("tcp", "tcp6"))
    rows = (line.split() for t in tables if t.exists() for line in t.read_text().splitlines())
    listening = [row[1] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"]
    assert listening == [f"0100007F:{port:04X}"]
    assert get(ui.url).headers["referrer-policy"] == "no-referrer"


def test_the_browsers_command_line_gets_an_address_that_works_once(daemon, tmp_path):
    noted, browser = tmp_path / "noted", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > {noted}.new && mv {noted}.new {noted}\n')
    browser.chmod(0o755)
    with Ui(daemon, options=(), env={"BROWSER": str(browser)}) as ui:
        wait_until(noted.exists)
        given = noted.read_text().strip()
        assert given != ui.url
        assert get(given).headers["location"] == urlsplit(ui.url).path
        assert get(given).status == 403


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        failed = gectl("ui", "--no-open", "--port", port, status=1)
    assert f"cannot listen on port {port}: Address already in use" in failed.err
