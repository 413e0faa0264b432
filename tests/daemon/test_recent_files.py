"""A large model that the daemon had lately is not uploaded again."""

import numpy as np
import trio

from gerund import GraphBuilder
from gerund.compiler import compile_model
from gerund.errors import GerundError
from gerund.format import write_gem
from gerund.wire.models import ModelOptions
from gerund_daemon.models import recent_files
from tests.daemon import simulation
from tests.daemon.support import fails

ROWS = 3 << 20
CONFIG = f"[limits]\nrecent_files_bytes = {6 * ROWS}"


def table_model(path, number):
    builder = GraphBuilder()
    table = builder.constant(np.full(ROWS, number, np.float32))
    builder.output("y", builder.op("Gather", table, builder.input("i", "int64", ["n"])))
    write_gem(compile_model(builder.build()), path)
    return path


def load(client, path):
    """Whether the file was uploaded, and what the model then answers."""
    sent = []

    def progress(stage, done, total):
        sent.append(stage == "upload" and done < total)

    client.load(path, name="m", device="emulator", progress=progress)
    (answer,) = client.infer("m", {"i": np.array([ROWS - 1])})["y"]
    client.unload("m")
    return any(sent), answer


def damage(path):
    with path.open("r+b") as file:
        file.seek(ROWS)
        file.write(b"?")


def test_the_newest_files_are_kept_within_the_limit(client, tmp_path):
    one, two = (table_model(tmp_path / f"{number}.gem", number) for number in (1, 2))
    found = [load(client, path) for path in (one, one, two, two, one)]
    assert found == [(True, 1), (False, 1), (True, 2), (False, 2), (True, 1)]


def test_damage_to_either_copy_is_noticed(daemon, client, tmp_path):
    path = table_model(tmp_path / "3.gem", 3)
    load(client, path)
    damage(*(daemon.state_dir / "recent").iterdir())
    assert [load(client, path), load(client, path)] == [(True, 3), (False, 3)]
    damage(path)
    with fails("invalid_model", "its checksum does not match"):
        load(client, path)


async def test_loads_at_once_keep_to_max_models(autojump_clock, monkeypatch, tmp_path):
    monkeypatch.setattr(recent_files, "SMALLEST_REUSED_BYTES", 0)
    refusals = []

    async def load_again(name):
        try:
            await manager.load_recent(name, 1, ModelOptions(), "7", trio.lowlevel.checkpoint)
        except GerundError as error:
            refusals.append(error.code)

    async with simulation.Simulation(monkeypatch).daemon(tmp_path, "max_models = 2") as gateway:
        manager = gateway.manager
        await simulation.load(gateway, "m", 7)
        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(load_again, name)
        assert (len(manager.list()), refusals) == (2, ["resource_exhausted"] * 2)
        assert len(list((tmp_path / "state" / "files").iterdir())) == 2
