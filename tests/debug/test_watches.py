"""`gectl watch`: conditions, drift, and watches that are stored."""

import re

import numpy as np
import pytest

from gerund.errors import GerundError
from gerund.format.recording import RecordingWriter
from gerund.wire.conditions import Condition
from gerund.wire.drift import Baseline, Drift, Moments
from gerund.wire.exchanges import Exchange
from gerund.wire.records import Record, Stats
from tests.cli.gectl import gectl
from tests.daemon.harness import wait_until
from tests.debug.gectl_process import Watching
from tests.debug.networks import save
from tests.http.http_daemon import HttpDaemon
from tests.runtime.support import parse

SQUARES = """
    squares (float[n, 16] x) => (float[n, 16] y) {
        [square] squared = Mul(x, x)
        [squash] y = Tanh(squared)
    }
"""


@pytest.fixture(scope="module")
def daemon():
    with HttpDaemon() as daemon, daemon.client() as client:
        client.load(save(parse(SQUARES), daemon.folder / "squares"))
        yield daemon


def watch(daemon, *options, status=0):
    return gectl("watch", "squares", *options, "--socket", daemon.socket, status=status)


def listed(daemon):
    """The worker answers this after it has checked the runs before."""
    return watch(daemon, "--list", "--json").json


def filled(value, rows=2):
    return {"x": np.full((rows, 16), value, np.float32)}


def hits_metric(daemon):
    text = daemon.request("GET", "/metrics")[1].decode()
    return float(re.search(r'gerund_watch_hits_total{model="squares"} (\S+)', text)[1])


def test_a_hit_on_a_hidden_value_leaves_a_report_that_replays(daemon, tmp_path):
    before = hits_metric(daemon)
    options = ("--op", "square", "--when", "max > 1000", "--json")
    with Watching(daemon, "watch", "squares", *options) as watching, daemon.client() as client:
        # Large enough for shared memory, which the next request overwrites.
        for name, value in (("calm", 31), ("wild", 32), ("after", 0)):
            answer = client.infer("squares", filled(value, rows=2048), request_id=name)
            assert not answer.tripped
        hit = watching.next()
        assert hit["request_ids"] == ["wild"] and "has max 1024" in hit["message"]
        report = client.overflow_report(hit["report_id"])
        assert np.array_equal(report.inputs["x"].array, filled(32, rows=2048)["x"])
        assert [(w["hits"], w["stored"]) for w in listed(daemon)] == [(1, False)]
    assert hits_metric(daemon) == before + 1
    wait_until(lambda: not listed(daemon))
    options = ("--out", tmp_path, "--clear", "--json", "--socket", daemon.socket)
    shown = gectl("overflow", "squares", *options).json
    assert [(g["op_name"], g["cause"], g["count"]) for g in shown["groups"]] == [
        ("square", "watch", 1)
    ]
    assert np.load(shown["replays"][report.id])["x"].max() == 32


def test_a_stored_watch_for_drift_holds_across_a_restart_and_goes_with_its_model(daemon, tmp_path):
    rng = np.random.default_rng(0)

    def request(mean=0.0):
        return {"x": rng.normal(mean, 1, (rng.integers(1, 5), 16)).astype(np.float32)}

    writer = RecordingWriter(tmp_path)
    for count in range(60):
        if count == 5:
            assert "this one has 5" in watch(daemon, "--baseline", tmp_path, status=1).err
        inputs = request()
        writer.add(Exchange(inputs, {"y": np.tanh(inputs["x"] ** 2)}))
    stored = watch(daemon, "--baseline", tmp_path, "--store", "--json").json
    other = watch(daemon, "--when", "min < -100", "--store", "--json").json
    watch(daemon, "--remove", other["id"])
    (daemon.state_dir / "watches" / "damaged.json").write_text("{")
    daemon.kill()
    daemon.start()
    with daemon.client() as client:
        for _ in range(200):
            client.infer("squares", request())
        assert [(w["id"], w["hits"]) for w in listed(daemon)] == [(stored["id"], 0)]
        for _ in range(50):
            client.infer("squares", request(mean=0.5))
        assert listed(daemon)[0]["hits"] == 1
        (group,) = client.overflows("squares")
        assert (group.watch, group.cause, group.op_type) == (stored["id"], "drift", "Input")
        client.unload("squares")
        assert [path.stem for path in (daemon.state_dir / "watches").iterdir()] == ["damaged"]
        client.load(daemon.folder / "squares.onnx")
    assert listed(daemon) == []


def test_the_list_says_all_that_a_watch_selects(daemon):
    options = ("--when", "max > 1", "--op", "squash", "--mode", "input", "--every", 3)
    stored = watch(daemon, *options, "--store", "--json").json
    assert "ops squash, inputs, one run in 3" in watch(daemon, "--list").out
    watch(daemon, "--remove", stored["id"])


def test_a_watch_that_matches_nothing_is_refused_and_not_kept(daemon):
    refusal = watch(daemon, "--op", "sqare", "--when", "max > 1", "--store", status=1)
    assert "the nearest are 'square'" in refusal.err
    assert "has no watch '../format'" in watch(daemon, "--remove", "../format", status=1).err
    assert listed(daemon) == []


@pytest.mark.parametrize(
    ("text", "evidence"),
    [
        ("max>2.5", "max 3"),
        ("absmax >= 4 and mean < 0", "absmax 4, mean -0.5"),
        ("max > 3 and min < 0", None),
        ("max > 1e3 and min < 0  or\tstd > 3.4", "std 3.5"),
        ("nan_count != 0", "nan_count 1"),
    ],
)
def test_conditions_on_minus_four_three_and_nan(text, evidence):
    record = Record("tensor", shape=(3,), stats=Stats(-4.0, 3.0, -0.5, 5.0, 1, 0))
    assert Condition(text).evidence(record) == evidence


@pytest.mark.parametrize(
    "text", ["", "max", "max > ", "peak > 1", "max > nan", "max > 1 + 1", "exit() > 0", "1" * 2000]
)
def test_anything_else_is_no_condition(text):
    with pytest.raises(GerundError, match=r"is no (comparison|statistic)|at most 1000"):
        Condition(text)


@pytest.mark.parametrize("kind", ["normal", "exponential", "lognormal"])
@pytest.mark.parametrize(("shift", "scale"), [(0.5, 1), (0, 3)])
def test_ordinary_requests_never_drift_and_changed_ones_soon_do(kind, shift, scale):
    rng = np.random.default_rng(1)

    def requests(count, shift=0, scale=1):
        values = getattr(rng, kind)(size=(count, 64)) * scale + shift
        return list(map(Moments, values.mean(1).tolist(), (values**2).mean(1).tolist()))

    drift = Drift(Baseline.of(requests(100)))
    assert not any(map(drift.add, requests(10_000)))
    assert any(map(drift.add, requests(50, shift, scale)))
