"""The commands that work on files, and what all commands have in common."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import helper

from gerund_client.cli.main import COMMANDS
from tests.cli import small_models
from tests.cli.gectl import gectl

HOSTILE = "[red]\x1b]0;title\x07\x9b2J\u202e:smile:"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", [[1.0, 2, 3]])
    return small_models.affine(tmp_path / "my model.onnx")


def test_compile_then_run(model):
    made = gectl("compile", model, "--shape", "x=4x3", "--json").json
    assert (made["path"], made["imported_operators"], made["operators"]) == ("my model.gem", 4, 3)
    gectl("run", made["path"], "-i", "x=x.npy", "-o", "out.npz")
    with np.load("out.npz") as saved:
        assert (saved["y"].tolist(), saved["z"].tolist()) == ([[3, 5, 7]], [[-1, -2, -3]])


def test_one_output_can_go_to_an_npy_file(model):
    assert "--only" in gectl("run", model, "-i", "x.npy", "-o", "y.npy", status=2).err
    gectl("run", model, "-i", "x.npy", "-o", "y.npy", "--only", "y")
    assert np.load("y.npy").tolist() == [[3, 5, 7]]


@pytest.mark.parametrize("option", [["-O0"], ["--max-rewrites", "0"]])
def test_compile_without_rewrites(model, option):
    assert gectl("--json", "compile", model, *option).json["operators"] == 4


def test_compile_reports_and_dumps_its_passes(model, tmp_path):
    rows = gectl("compile", model, "--report", "--dump-passes", "passes").out.splitlines()
    assert ["snapshot", "1", "1", "4", "3"] in [row.split()[:5] for row in rows]
    graphs = [path.read_text() for path in sorted((tmp_path / "passes").iterdir())]
    assert "Identity" in graphs[0]
    assert "Identity" not in graphs[-1]


def test_compile_never_overwrites_its_input(model):
    before = model.read_bytes()
    assert "overwrite" in gectl("compile", model, "-o", model, status=2).err
    assert model.read_bytes() == before


@pytest.mark.parametrize(("device", "runs"), [("cpu", "native"), ("emulator", "numpy")])
def test_inspect_says_how_operators_run(model, device, runs):
    rows = [row.split() for row in gectl("inspect", model, "--device", device).out.splitlines()]
    assert ["input", "x", "float32", "[batch,", "3]"] in rows
    assert ["Neg", runs, "1", "-"] in rows


def test_inspect_shows_streams_events_and_memory(tmp_path):
    nodes = [
        helper.make_node("Softmax", ["x"], ["left"]),
        helper.make_node("LogSoftmax", ["x"], ["right"]),
        helper.make_node("Concat", ["left", "right"], ["y"], axis=0),
    ]
    x, y = (small_models.tensor(name, "float32", [None, 64]) for name in "xy")
    model = small_models.save(tmp_path / "fork.onnx", nodes, [x], [y])
    shown = gectl("inspect", model, "--plan", "--device", "emulator", "--shape", "x=4x64").out
    assert "5 tasks, 2 streams, 1 event" in shown
    assert "Arena   2.0 KiB" in shown
    assert "event record 0" in shown
    assert "event wait 0" in shown


def test_nan_is_valid_json_and_warned_of(model):
    np.save("x.npy", [[np.nan, np.inf, 1]])
    outcome = gectl("run", model, "-i", "x.npy", "--only", "z", "--json")
    assert outcome.json["outputs"] == {
        "z": {
            **{"dtype": "float32", "shape": [1, 3], "data": [["NaN", "-Infinity", -1]]},
            **{"min": -1, "max": -1, "mean": -1, "nan_count": 1, "inf_count": 1},
        }
    }
    assert "warning" in outcome.err
    assert "'x'" in outcome.err


def test_names_reach_the_terminal_as_plain_text(tmp_path):
    tensors = (HOSTILE, HOSTILE + "!", "int64", [])
    model = small_models.echo(tmp_path / f"{HOSTILE}.onnx", tensors)
    for outcome in (
        gectl("inspect", model, "--plan", "--nodes"),
        gectl("run", model, "--random"),
        gectl("run", model, status=1),
        gectl("run", HOSTILE, status=1),
    ):
        shown = outcome.out + outcome.err
        assert r"[red]\x1b]0;title\x07\x9b2J\u202e:smile:" in shown
        assert shown.replace("\n", "").isprintable()
    assert list(gectl("run", model, "--random", "--json").json["outputs"]) == [HOSTILE + "!"]


@pytest.mark.parametrize(
    ("arguments", "status", "code", "words"),
    [
        (["run", "absent.onnx"], 1, "not_found", "absent.onnx"),
        (["inspect", "x.npy"], 1, "invalid_model", "x.npy"),
        (["run", "my model.onnx", "-i", "x=absent.npy"], 1, "io_error", "absent.npy: No such"),
        (["run", "my model.onnx", "--random", "-o", "no/y.npz"], 1, "io_error", "no/y.npz"),
        (["run", "my model.onnx", "--shape", "x=2x4"], 1, "invalid_argument", "'x'"),
        (["run", "my model.onnx", "--shape", "x=2,4"], 2, "usage", "NAME=1x128"),
        (["list", "--socket", "absent.sock"], 1, "unavailable", "absent.sock"),
        (["lst"], 2, "usage", "Did you mean 'list'?"),
        (["infer", "m", "--timeout", "nan"], 2, "usage", "finite"),
        (["load"], 2, "usage", "SOURCE"),
    ],
)
def test_a_failure_is_one_message(model, arguments, status, code, words):
    plain = gectl(*arguments, status=status)
    assert words in plain.err
    assert (plain.out, len(plain.err.splitlines())) == ("", status)
    error = gectl(*arguments, "--json", status=status).json["error"]
    assert error["code"] == code
    assert words in error["message"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_takes_the_common_options(name):
    assert {"--json", "--socket"} <= set(gectl(name, "--help").out.split())


@pytest.mark.parametrize("arguments", [["--help"], ["completion", "zsh"]])
def test_a_closed_pipe_is_quiet(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "gerund_client.cli", *arguments]
    finished = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (1, b"")
