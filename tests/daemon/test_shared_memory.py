import os
from pathlib import Path

import numpy as np

from gerund.wire.link import OpenFile
from tests.daemon.harness import wait_until
from tests.daemon.support import Raw, fails, info_of, paused

MODELS = {"mixed": {"device": "cpu"}}
LARGE = 100_000


def inputs_of(value, size=LARGE):
    return {"x": np.full(size, value, np.float32), "n": np.full(size, value, np.int64)}


def blocks_of(pid):
    """The address ranges of the process's shared blocks."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    bounds = [line.split()[0].split("-") for line in lines if "memfd:gerund " in line]
    return [range(int(start, 16), int(stop, 16)) for start, stop in bounds]


def is_shared(array):
    return any(array.ctypes.data in block for block in blocks_of("self"))


def test_large_outputs_come_through_one_reused_block(daemon, client):
    client.infer("mixed", inputs_of(0))
    addresses = set()
    for value in range(5):
        outputs = client.infer("mixed", inputs_of(value))
        assert list(outputs) == ["y", "m", "total"]
        assert (outputs["y"] == 2 * value).all() and (outputs["m"] == -value).all()
        assert outputs["total"] == LARGE * value
        assert is_shared(outputs["y"]) and is_shared(outputs["m"])
        addresses.add(outputs["y"].ctypes.data)
        del outputs
    assert len(addresses) == 1
    assert blocks_of(daemon.pid) == []


def test_no_returned_array_or_view_is_ever_overwritten(client):
    views = [
        client.infer("mixed", inputs_of(value))["y"][5:].reshape(-1, 5).T for value in range(50)
    ]
    client.close()
    assert all((view == 2 * value).all() for value, view in enumerate(views))


def test_outputs_that_outgrow_the_block_still_arrive(client):
    for size in (LARGE, LARGE, 20 * LARGE, 20 * LARGE, 3):
        outputs = client.infer("mixed", inputs_of(1, size), outputs=["m", "y"])
        assert list(outputs) == ["m", "y"]
        np.testing.assert_array_equal(outputs["y"], np.full(size, 2))


def test_a_late_answer_cannot_land_in_a_later_result(client):
    for _ in range(2):
        address = client.infer("mixed", inputs_of(0))["y"].ctypes.data
    inode = _inode_at(address)
    with paused(info_of(client, "mixed").worker_pid), fails("deadline_exceeded"):
        client.infer("mixed", inputs_of(1), timeout=0.02)
    y = client.infer("mixed", inputs_of(2))["y"]
    assert (y == 4).all()
    assert _inode_at(y.ctypes.data) != inode


def _inode_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < stop:
            return line.split()[4]


def test_the_worker_unmaps_a_departed_clients_memory(client):
    worker = info_of(client, "mixed").worker_pid
    client.infer("mixed", inputs_of(1))
    assert blocks_of(worker)
    client.close()
    wait_until(lambda: not blocks_of(worker))


def test_memory_that_could_shrink_under_the_worker_is_refused(daemon):
    file = OpenFile(os.memfd_create("unsealed"))
    os.ftruncate(file.fd, 4096)
    tensor = {"dtype": "float32", "shape": [1], "offset": 0, "size": 4, "file": 0}
    with Raw(daemon) as raw:
        raw.send({"id": 1, "op": "infer", "model": "mixed", "inputs": {"x": tensor}}, (), [file])
        code, message = raw.error(1)
    assert code == "invalid_argument" and "F_SEAL_SHRINK" in message


def test_a_dump_shows_what_ran_though_the_client_reuses_the_memory(client):
    client.infer("mixed", inputs_of(0))
    with client.subscribe("mixed", types=["Add"], mode="all", data="tensor") as stream:
        for value in range(1, 9):
            client.infer("mixed", inputs_of(value))["y"][:] = -1
        outputs = {"x": 1, "y": 2}
        while (record := stream.get(timeout=60)).kind != "step_end" or record.step < 7:
            if record.kind == "tensor":
                assert (record.array == outputs[record.tensor_name] * (record.step + 1)).all()
