import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import trio

from gerund.wire.models import ModelOptions
from gerund.wire.records import Record
from gerund.wire.reports import OverflowGroup, OverflowReport, pack_report
from gerund_client import GerundError
from gerund_daemon.dumps.report_files import ReportFiles
from gerund_daemon.dumps.reports import ReportStore
from gerund_daemon.models import store
from gerund_daemon.worker.debug.triage import Allowance, _look
from tests.cli.gectl import gectl, strict_json
from tests.daemon.harness import Daemon, wait_until
from tests.debug.gectl_process import Watching
from tests.debug.networks import logarithm, save, vector

FORMAT_1 = Path(__file__).with_name("overflows-v1")


def test_a_rare_fault_outlives_a_flood_and_restarts_and_can_be_replayed(tmp_path):
    path = save(logarithm(), tmp_path / "model")
    with Daemon() as daemon, daemon.client() as client:
        checksum = client.load(path, "net").checksum
        for number in range(1500):
            client.infer("net", vector(-1), request_id=f"flood-{number}")
            if number == 1400:
                # Both operators are in one task, so only a diagnosis tells them apart.
                client.infer("net", vector(9, 0.5), request_id="rare")
        with Watching(daemon, "dump", "net", "--steps", "0-1", "--json") as dump:
            client.infer("net", vector(3))
            assert [dump.next()["kind"] for _ in range(2)] == ["tensor", "step_end"]
            daemon.stop()
            daemon.start()
            gap = dump.next()
            assert (gap["kind"], gap["exact"]) == ("gap", False)
            client.infer("net", vector(3))
            assert [(line["kind"], line["step"]) for line in dump.rest()] == [
                ("tensor", 1),
                ("step_end", 1),
            ]

        flood, rare = client.overflows("net")
        assert (flood.op_name, flood.count, len(flood.reports)) == ("Log_logged", 1500, 8)
        assert flood.reports[0].request_ids == ("flood-0",)
        assert flood.last_request_ids == ["flood-1499"]
        assert (rare.op_name, rare.count, rare.reports[0].checksum) == ("Sqrt_y", 1, checksum)

        client.infer("net", vector(np.nan), request_id="last words")
        daemon.kill()
        daemon.start()
        client.unload("net")
        assert client.overflows("net")[0].reports[0].request_ids == ("last words",)

        options = ("--socket", daemon.socket, "--out", tmp_path / "out")
        shown = gectl("overflow", "net", "--request", "rare", *options).out
        assert "Sqrt 'Sqrt_y' made 1 NaN in 2 elements from finite inputs" in shown
        (replay,) = (tmp_path / "out").glob("*/inputs.npz")
        assert strict_json(replay.with_name("report.json").read_text())["checksum"] == checksum
        assert (
            gectl("run", path, "--inputs", replay, "--json").json["outputs"]["y"]["nan_count"] == 1
        )
        assert gectl("compare", path, "--inputs", replay, "--json").json["first"] is None

        gectl("overflow", "net", "--clear", "--socket", daemon.socket)
        wait_until(lambda: not list(daemon.state_dir.glob("overflows/*.report")))
        with pytest.raises(GerundError, match="no model is called"):
            client.overflows("net")


def test_an_allowance_refills_at_its_rate():
    allowance = Allowance(2)
    assert allowance.is_left(100, rate=0.1)
    allowance.spend(3)
    assert not allowance.is_left(109, rate=0.1)
    assert allowance.is_left(111, rate=0.1)


def test_requests_with_the_same_extremes_look_different_by_a_zero_or_by_their_outputs():
    usual = _look(vector(-1, 2, 5), vector(np.nan, 1))
    assert usual == _look(vector(4, -1, 3), vector(7, np.nan))
    assert usual != _look(vector(-1, 0, 5), vector(np.nan, 1))
    assert usual != _look(vector(-1, 2, 5), vector(np.nan, np.inf))


async def note(reports, op_name, elements, time=1.0):
    def tensor(kind, op_type):
        array = np.zeros(elements, np.uint8)
        return Record(kind, op_type=op_type, shape=array.shape, dtype="uint8", array=array)

    header, blobs = pack_report(tensor("overflow", "Log"), [tensor("tensor", "Input")], arrays=True)
    incident = {"op_name": op_name, "op_type": "Log", "is_fault": False, "time": time}
    incident |= {
        "request_ids": [],
        "cause": "nan",
        "message": "",
        "report": header | {"seed": 0, "optimisation": 1},
    }
    await reports.note(store.ModelRecord("net", options=ModelOptions()), incident, b"".join(blobs))


async def opened(nursery, folder, most_bytes=1 << 20):
    reports = ReportStore(folder, lambda: most_bytes)
    await nursery.start(reports.keep_saving)
    return reports


async def test_the_store_stays_within_its_size_at_the_flood_s_expense(nursery, tmp_path):
    reports = await opened(nursery, tmp_path, most_bytes=100_000)
    await note(reports, "rare", 11_000)
    await note(reports, "large", 20_000)
    await note(reports, "huge", 200_000)
    for number in range(10):
        await note(reports, "flood", 10_000, time=2.0 + number)
    assert sum(path.stat().st_size for path in tmp_path.glob("*.report")) <= 100_000
    kept = {g["op_name"]: [list(r["parts"]) for r in g["reports"]] for g in reports.groups("net")}
    assert kept["rare"] == [["request", "operator"]]
    assert (kept["large"], kept["huge"]) == ([["request"]], [[]])
    assert [report["time"] for report in reports.groups("net")[0]["reports"]] == [2, 11]


async def test_damaged_files_cost_only_themselves(nursery, tmp_path):
    reports = await opened(nursery, tmp_path)
    for time in (1.0, 2.0, 3.0):
        await note(reports, "op", 100, time)
    first = min(await trio.Path(tmp_path).glob("*.report"))
    await first.write_bytes((await first.read_bytes())[:-1])
    (tmp_path / "counts.json").write_text("{")
    (group,) = (await opened(nursery, tmp_path)).groups("net")
    assert (group["count"], [report["time"] for report in group["reports"]]) == (2, [2, 3])


async def test_no_wrong_value_in_a_side_file_gets_past_opening(nursery, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "store")
    files = ReportFiles(folder)
    (count,), (header,) = files.open()
    _, payload = files.read(header["id"])
    for wrong in (None, [], {"a": 1}):
        for key in count.keys() - {"last_request_ids"}:
            files.write_counts([count | {key: wrong}])
            (group,) = (await opened(nursery, folder)).groups("net")
            assert (group["count"], len(group["reports"])) == (1, 1)
    for text in ("", "null", "[" * 100_000, '{"format": "one"}', '{"format": 1, "groups": [3]}'):
        (folder / "counts.json").write_text(text)
        assert len((await opened(nursery, folder)).groups("net")) == 1
    for key in ("model", "op_name", "is_fault", "time", "request_ids", "cause"):
        files.write(header | {key: {}}, payload)
        assert (await opened(nursery, folder)).groups("net") == []


async def test_a_newer_format_is_named_and_left_alone(nursery, tmp_path):
    content = json.dumps({"format": 2})
    (tmp_path / "counts.json").write_text(content)
    reports = await opened(nursery, tmp_path)
    await note(reports, "op", 100)
    with pytest.raises(GerundError, match="format 2 and this gerundd reads format 1"):
        reports.groups("net")
    assert (tmp_path / "counts.json").read_text() == content


async def test_a_store_of_format_1_is_still_read(nursery, tmp_path):
    reports = await opened(nursery, shutil.copytree(FORMAT_1, tmp_path / "store"))
    (group,) = map(OverflowGroup.from_wire, reports.groups("net"))
    report = OverflowReport.from_wire(*await reports.read(group.reports[0].id))
    assert (group.op_name, group.count, report.request_ids) == ("Log_logged", 1, ("first",))
    assert report.inputs["x"].array.tolist() == [1, 0]
    assert report.record.array.tolist() == [0, -np.inf]
