import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import numpy as np
import pytest

from tests.cli.gectl import gectl, strict_json
from tests.debug.ascend_reader import read_ascend
from tests.debug.gectl_process import Watching, gectl_command
from tests.debug.networks import (
    every_value,
    half_inputs,
    half_precision,
    image,
    safe_inputs,
    transformer,
    traps,
    vector,
)
from tests.runtime.support import parse

HOSTILE = ["../../up", "/abs/olute", "a/b", "a.b", "\x1b[2Jclear\n", "é" * 400, "é" * 401, "[x]*"]


@pytest.fixture
def hostile(serve):
    """A chain of Neg whose operators and tensors bear those names."""
    steps = "  ".join(f"v{i + 1} = Neg(v{i})" for i in range(len(HOSTILE)))
    model = parse(f"net (float[n] x) => (float[n] y) {{ v0 = Abs(x)  {steps}  y = Abs(v8) }}")
    nodes = model.graph.node
    for node, following, name in zip(nodes[1:], nodes[2:], HOSTILE, strict=False):
        node.name = node.output[0] = following.input[0] = name
    return serve("hostile", model)


def test_npy_files_and_their_index_can_be_compared(client, dump_daemon, net, tmp_path):
    out = tmp_path / "dump"
    with Watching(dump_daemon, "dump", net, "--tensor", "*", "--steps", "1", "--out", out) as dump:
        client.infer(net, image(3))
        client.infer(net, image())
        line = r"step 1  request \S+  chances  Softmax  float32\[1, 2, 36, 36\]  min="
        assert re.search(line, dump.text())
    *entries, end = map(strict_json, (out / "index.jsonl").read_text().splitlines())
    wanted = every_value(transformer(), image()) | image()
    assert (end["kind"], len(entries)) == ("step_end", len(wanted))
    for entry in entries:
        np.testing.assert_allclose(
            np.load(out / entry["file"]), wanted[entry["tensor_name"]], atol=1e-4
        )

    # The dump holds the request's input, so no other is needed.
    compared = gectl("compare", dump_daemon.folder / "net.onnx", out, "--json").json
    assert (compared["first"], len(compared["tensors"])) == (None, len(wanted) - 1)
    again = gectl("dump", net, "--out", out, "--socket", dump_daemon.socket, status=1)
    assert "holds a dump already" in again.err


def test_acl_json_gives_ascend_files(client, dump_daemon, net, tmp_path):
    layers = [{"model_name": "other"}, {"model_name": net, "layer": ["Add_biased", "Conv_again"]}]
    settings = {
        "dump_list": layers,
        "dump_path": str(tmp_path),
        "dump_mode": "all",
        "dump_step": "0",
    }
    (tmp_path / "acl.json").write_text(json.dumps({"dump": settings}), encoding="utf-8-sig")
    with Watching(dump_daemon, "dump", net, "--config", tmp_path / "acl.json") as dump:
        client.infer(net, image())
        dump.text()
    add, conv = sorted(tmp_path.glob(f"[0-9]*/0/{net}/1/0/*"))
    assert re.fullmatch(r"Conv\.Conv_again\.\d+\.0\.\d{16}", conv.name)
    wanted, found = every_value(transformer(), image()), read_ascend(conv)
    assert (found["op_name"], str(found["time"])) == ("Conv_again", conv.suffix[1:])
    assert found["inputs"][1].shape == (16, 16, 3, 3)
    np.testing.assert_allclose(found["inputs"][0], wanted["active"], atol=1e-4)
    np.testing.assert_allclose(found["outputs"][0], wanted["again"], atol=1e-4)
    np.testing.assert_allclose(read_ascend(add)["outputs"][0], wanted["biased"], atol=1e-4)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[", "bad settings"),
        ("{}", "'dump' is missing"),
        ('{"dump": {"dump_list": [{"model_name": "other"}]}}', "'other', but not 'net'"),
        ('{"dump": {"dump_debug": "yes"}}', "'on' or 'off'"),
    ],
)
def test_a_bad_acl_json_is_explained(tmp_path, content, words):
    (tmp_path / "acl.json").write_text(content)
    assert words in gectl("dump", "net", "--config", tmp_path / "acl.json", status=1).err


@pytest.mark.parametrize("form", ["npy", "ascend"])
def test_names_stay_in_the_folder_and_off_the_terminal(
    client, dump_daemon, hostile, tmp_path, form
):
    out = tmp_path / "a" / "b" / "c"
    options = ("--type", "Neg", "--count", len(HOSTILE), "--out", out, "--format", form)
    with Watching(dump_daemon, "dump", hostile, *options) as dump:
        client.infer(hostile, vector(2))
        text = dump.text()
    assert "\x1b" not in text and len(text.splitlines()) == len(HOSTILE)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".jsonl"]
    assert len(files) == len(HOSTILE) and all(path.is_relative_to(out) for path in files)
    if form == "ascend":
        found = {dump["op_name"]: dump["outputs"][0].item() for dump in map(read_ascend, files)}
        assert found == dict(zip(HOSTILE, [-2, 2] * 4, strict=True))


def test_json_lines_are_valid_for_nan_and_overflows_can_be_followed(client, dump_daemon, serve):
    name = serve("traps-cpu", traps())
    with (
        Watching(dump_daemon, "dump", name, "--op", "Log*", "--steps", "0", "--json") as dump,
        Watching(dump_daemon, "overflow", name, "--follow", "--json") as follow,
    ):
        client.infer(name, safe_inputs(chain=-2))
        tensor, overflow, end = dump.rest()
        assert "groups" in follow.next()
        assert follow.next()["message"] == overflow["message"]
        follow.process.send_signal(signal.SIGINT)
        assert follow.rest() == []
    assert (tensor["stats"]["nan_count"], tensor["stats"]["min"]) == (8, "NaN")
    assert (overflow["op_name"], end["kind"]) == ("Log_logged", "step_end")


def test_fp16_risk_ranks_by_headroom(client, dump_daemon, serve):
    name = serve("fused", half_precision())
    with Watching(dump_daemon, "dump", name, "--fp16-risk", "--steps", "0-2", "--json") as dump:
        for x in (2, 512, 4):
            client.infer(name, half_inputs(x))
        ranking = [line for line in dump.rest() if line["tensor_name"] != "lowest"]
    first = ranking[0]
    assert (first["tensor_name"], first["step"], first["headroom"]) == ("square", 1, 65504 / 512**2)
    assert ranking[-1]["masked"]


def test_a_terminal_gets_a_live_table(client, dump_daemon, hostile):
    ours, theirs = pty.openpty()
    command = gectl_command(
        dump_daemon, "dump", hostile, "--op", "*", "--steps", "0", "--histogram"
    )
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "12"}
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    try:
        shown = b""
        while b"waiting for a request" not in shown:
            shown += os.read(ours, 4096)
        client.infer(hostile, vector(2, 4))
        # Linux reports the end of a terminal as an error.
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
    text = shown.decode()
    assert "hostile: 1 step, 10 tensors" in text and "HISTOGRAM" in text
    assert "\x1b[2J" not in text and r"\x1b[2Jclear\n" in text


def test_profile_times_tasks_and_writes_a_trace(dump_daemon, net, tmp_path):
    options = ("--random", "--count", 3, "--trace", tmp_path / "trace.json")
    options += ("--socket", dump_daemon.socket)
    assert re.search(r"Conv +2 ", gectl("profile", net, *options).out)
    profile = gectl("profile", net, "--json", *options).json
    assert 0 < profile["task_seconds"] < profile["seconds"]
    assert sum(t["seconds"] for t in profile["types"]) == pytest.approx(profile["task_seconds"])
    events = strict_json((tmp_path / "trace.json").read_text())["traceEvents"]
    steps = [event for event in events if event.get("cat") == "step"]
    tasks = [event for event in events if event["ph"] == "X" and event not in steps]
    assert (len(steps), len(tasks)) == (3, 3 * len(profile["tasks"]))
    for task in tasks:
        assert any(
            s["ts"] <= task["ts"] <= task["ts"] + task["dur"] <= s["ts"] + s["dur"] for s in steps
        )
