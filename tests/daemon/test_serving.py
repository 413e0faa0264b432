import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import trio

from gerund_client import AsyncClient, Client
from tests.daemon.harness import wait_until
from tests.daemon.support import GRAPHS, Raw, fails, info_of, paused, until_queued, x_of

MODELS = {"double": {"device": "cpu"}}


def test_an_onnx_file_is_compiled_uploaded_served_and_unloaded(daemon, client, tmp_path):
    path = tmp_path / "my model.onnx"
    text = f'<ir_version: 9, opset_import: ["" : 18]> g {GRAPHS["square"]}'
    onnx.save(onnx.parser.parse_model(text), path)
    stages = []
    info = client.load(path, device="emulator", progress=lambda *report: stages.append(report))
    assert stages == [("compile", 0, 0), ("upload", info.size, info.size), ("start", 0, 0)]
    assert (info.name, info.state) == ("my_model", "ready")
    assert info.inputs == [{"name": "x", "dtype": "float32", "shape": ["N"], "optional": False}]
    assert client.infer("my_model", x_of(2, 3))["y"].tolist() == [4, 9]
    client.unload("my_model")
    assert not Path(f"/proc/{info.worker_pid}").exists()
    assert len(list((daemon.state_dir / "files").iterdir())) == 1
    with fails("not_found", "my_model.*double"):
        client.infer("my_model", x_of(1))


def test_the_result_names_its_request(client):
    named = client.infer("double", x_of(1), request_id="order-7")
    assert (named.request_id, named.tripped, named.batch_size) == ("order-7", [], 1)
    assert len({client.infer("double", x_of(1)).request_id for _ in range(3)}) == 3
    assert client.infer("double", x_of(3e38)).tripped


@pytest.mark.parametrize(
    "x",
    [
        np.arange(6, dtype=">f4"),
        np.arange(12, dtype=np.float32)[::-2],
        np.arange(60_000, dtype=">f4")[::2],
        np.zeros(0, np.float32),
    ],
    ids=["big-endian", "strided", "large", "empty"],
)
def test_inputs_may_lie_in_memory_any_way(client, x):
    y = client.infer("double", {"x": x})["y"]
    np.testing.assert_array_equal(y, 2 * x)
    assert y.flags.writeable


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": np.ones(1, np.float32)}, "'z'.*'x'"),
        ({"x": np.ones(1)}, "'x'.*float32.*float64"),
        ({"x": np.ones((1, 1), np.float32)}, "'x'.*rank 1.*rank 2"),
        ({"x": np.array(["text"])}, "'x'.*float32.*got str"),
        ({"x": np.array(["2026-01-01"], "datetime64")}, "'x'.*cannot be sent"),
        ({"x": [[1], [1, 2]]}, "'x' is not a tensor"),
        ({}, "'x'.*missing"),
    ],
)
def test_a_wrong_input_is_named_and_the_model_serves_on(client, inputs, message):
    with fails("invalid_argument", message):
        client.infer("double", inputs)
    assert client.infer("double", x_of(1))["y"] == [2]


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".hidden", "-x", "a\n", "é", "n" * 129])
def test_the_daemon_refuses_a_bad_model_name(raw, name):
    with fails("invalid_argument", "not a model name"):
        raw.call("load", model=name, size=10)


@pytest.mark.parametrize("options", [{"threads": 0}, {"max_batch": "8"}, {"colour": 1}])
def test_a_bad_option_is_named(client, gem, options):
    with fails("invalid_argument", next(iter(options))):
        client.load(gem("double"), **options)


def test_absent_files_and_daemons_get_one_clear_error(client, tmp_path):
    with fails("not_found", "absent.gem"):
        client.load(tmp_path / "absent.gem")
    with fails("unavailable", "no daemon is listening"):
        Client(tmp_path / "s").list()


def test_inspect_gives_kernels_and_a_plan(client):
    described = client.inspect("double", plan=True, shapes={"x": (5,)})
    assert described["model"]["name"] == "double"
    assert described["runtime"]["device"] == "cpu"
    assert described["plan"]
    with fails("invalid_argument", "'x'"):
        client.inspect("double", plan=True, shapes={"x": (-5,)})


def test_threads_share_one_client(client):
    def ask(n):
        return client.infer("double", {"x": np.full(n * 300, n, np.float32)})["y"]

    with ThreadPoolExecutor(8) as pool:
        for n, y in enumerate(pool.map(ask, range(150))):
            np.testing.assert_array_equal(y, np.full(n * 300, 2 * n))


async def test_tasks_share_one_client_and_some_give_up(daemon):
    answers = {}

    async def ask(n):
        with trio.move_on_after(0.001 * (n % 7) if n % 3 == 0 else 60):
            answers[n] = (await client.infer("double", x_of(*[n] * 15_000)))["y"]

    async with AsyncClient(daemon.socket) as client, trio.open_nursery() as nursery:
        for n in range(100):
            nursery.start_soon(ask, n)
    assert set(answers) >= {n for n in range(100) if n % 3}
    assert all((y == 2 * n).all() for n, y in answers.items())


async def test_cancelling_a_task_takes_its_request_off_the_queue(daemon):
    async with AsyncClient(daemon.socket) as client:
        # Once this is answered the worker is idle.
        await client.infer("double", x_of(0))
        with paused((await client.list())[0].worker_pid):
            async with trio.open_nursery() as nursery:
                for _ in range(4):
                    nursery.start_soon(client.infer, "double", x_of(1))
                await until_queued(client, "double", 3)
                nursery.cancel_scope.cancel()
            assert (await client.list())[0].queued == 0
        assert (await client.infer("double", x_of(5)))["y"] == [10]


def test_deadlines_pass_both_while_running_and_while_queued(client):
    with paused(info_of(client, "double").worker_pid):
        with fails("deadline_exceeded", "0.02 s passed while running"):
            client.infer("double", x_of(1), timeout=0.02)
        with fails("deadline_exceeded", "while waiting"):
            client.infer("double", x_of(2), timeout=0.02)
    assert client.infer("double", x_of(3), timeout=60)["y"] == [6]


def test_a_frozen_daemon_cannot_hang_a_call_that_has_a_time_out(daemon, client):
    with paused(daemon.pid), fails("deadline_exceeded"):
        client.status(timeout=0.02)
    assert client.status()["pid"] == daemon.pid


def test_a_client_that_leaves_costs_nothing(daemon, client):
    with paused(info_of(client, "double").worker_pid):
        with Raw(daemon) as raw:
            for call_id in range(1, 6):
                raw.infer(call_id, "double", x_of(1))
            raw.settle()
            assert info_of(client, "double").queued == 4
        wait_until(lambda: client.status()["connections"] == 1)
        assert (info_of(client, "double").queued, client.status()["held_bytes"]) == (0, 0)


def test_users_text_cannot_forge_a_log_line(daemon, client):
    with fails("invalid_argument"):
        client.infer("double", {}, request_id="a\nlevel=error \x1b[2J")
    wait_until(lambda: r'request_id="a\nlevel=error \u001b[2J"' in daemon.log())


def test_listing_imports_nothing_heavy(daemon):
    program = (
        "import sys, gerund_client; assert gerund_client.Client().list(); "
        "print({'numpy', 'onnx', 'trio'} & set(sys.modules))"
    )
    environment = os.environ | {"GERUND_SOCKET": str(daemon.socket)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"set()\n"


def test_a_worker_never_loads_onnx(client):
    maps = Path(f"/proc/{info_of(client, 'double').worker_pid}/maps").read_text()
    assert "/numpy/" in maps
    assert "/onnx/" not in maps
