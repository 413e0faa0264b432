import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gerund_client import AsyncClient, GerundError
from gerund_daemon.worker.debug.pace import Pace
from tests.daemon.harness import wait_until
from tests.debug.networks import (
    every_value,
    image,
    logarithm,
    read_step,
    safe_inputs,
    save,
    transformer,
    traps,
    vector,
)
from tests.distances import relative_l2
from tests.runtime.support import parse


def test_looking_never_changes_the_answer(client, serve, device):
    name = "net" if device == "cpu" else f"net-on-{device}"
    serve(name, transformer(), device=device)
    plain = client.infer(name, image(2))["y"].tobytes()
    choices = itertools.product(
        [{}, {"ops": ["*"], "buffers": True}, {"types": ["Softmax"], "histogram": 4}],
        ["input", "output", "all"],
        ["stats", "tensor"],
    )
    selections = [{**what, "mode": mode, "data": data} for what, mode, data in choices]
    for selection in [*selections, {"overflow": True}, {"profile": True}, {"lossless": True}]:
        with client.subscribe(name, **selection):
            assert client.infer(name, image(2))["y"].tobytes() == plain, selection
    assert client.infer(name, image(2))["y"].tobytes() == plain


def test_every_value_arrives_under_its_name_and_in_its_layout(client, serve, device):
    name = "net" if device == "cpu" else f"net-on-{device}"
    serve(name, transformer(), device=device)
    wanted = every_value(transformer(), image(2))
    with client.subscribe(name, ops=["*"], data="tensor") as stream:
        client.infer(name, image(2), request_id="mine")
        records = read_step(stream)
    assert sorted(record.tensor_name for record in records) == sorted(wanted)
    for record in records:
        array = wanted[record.tensor_name].astype(np.float64)
        assert relative_l2(record.array, array) < 1e-5, record
        assert record.op_name == f"{record.op_type}_{record.tensor_name}"
        assert (record.model, record.step, list(record.request_ids)) == (name, 0, ["mine"])
        assert (record.shape, record.dtype, record.io) == (array.shape, "float32", "output")
        own, stats = record.array.astype(np.float64), record.stats
        assert (stats.min, stats.max) == (own.min(), own.max())
        assert (stats.mean, stats.l2) == pytest.approx((own.mean(), np.linalg.norm(own)), 1e-9)
    recomputed = {record.tensor_name for record in records if record.recomputed}
    assert {"conv", "chances", "product"} <= recomputed
    assert not {"active", "same", "y"} & recomputed


def test_with_no_pattern_it_covers_what_tasks_write(client, net):
    with client.subscribe(net) as stream:
        client.infer(net, image())
        records = read_step(stream)
    names = {record.tensor_name for record in records}
    assert {"active", "again", "biased", "y"} <= names
    # Inside a fusion, an alias, and a view.
    assert not {"conv", "product", "chances", "same", "split"} & names
    assert not any(record.recomputed or record.array is not None for record in records)
    assert len({record.task_id for record in records}) == len(records)


def test_subscribers_get_their_own_selections(client, net):
    with (
        client.subscribe(net, ops=["Add_biased"], mode="input", data="tensor") as inputs,
        client.subscribe(net, types=["Conv"], tensors=["ima?e"], histogram=5) as convolutions,
        client.subscribe(net, tensors=["y"], steps="1|3-4") as stepped,
        client.subscribe(net, tensors=["y"], every=3, data="tensor") as sampled,
    ):
        answers = [client.infer(net, image(size))["y"] for size in (1, 2, 3, 1, 2, 3, 1)]
        product, bias = read_step(inputs)
        assert [(r.tensor_name, r.io, r.index) for r in (product, bias)] == [
            ("product", "input", 0),
            ("bias", "input", 1),
        ]
        assert bias.array.shape == (16,)
        records = read_step(convolutions)
        assert [record.tensor_name for record in records] == ["image", "conv", "again"]
        counts, _ = np.histogram(image()["image"].astype(np.float64), 5)
        assert list(records[0].stats.histogram) == counts.tolist()
        assert records[0].array is None
        assert [r.step for r in stepped if r.kind == "tensor"] == [1, 3, 4]
        for step in (0, 3, 6):
            (record,) = read_step(sampled)
            assert record.step == step
            np.testing.assert_array_equal(record.array, answers[step])


def test_each_subscriber_gets_a_histogram_of_its_own_size(client, net):
    with (
        client.subscribe(net, tensors=["y"], histogram=7) as fine,
        client.subscribe(net, tensors=["y"], histogram=2) as coarse,
        client.subscribe(net, tensors=["y"]) as plain,
    ):
        y = client.infer(net, image())["y"].astype(np.float64)
        for stream, bins in ((fine, 7), (coarse, 2)):
            assert list(read_step(stream)[0].stats.histogram) == np.histogram(y, bins)[0].tolist()
        assert read_step(plain)[0].stats.histogram is None


def test_scratch_memory_is_a_buffer(client, serve):
    name = serve("traps-cpu", traps())
    with client.subscribe(name, ops=["MatMul_half*"], buffers=True, data="tensor") as stream:
        client.infer(name, safe_inputs(halves=3))
        output, buffer = read_step(stream)
    assert (buffer.io, buffer.op_name, buffer.task_id) == ("buffer", output.op_name, output.task_id)
    # The kernel widens its float16 rows there.
    assert buffer.array.view(np.float32)[:64].tolist() == [3] * 64


@pytest.mark.parametrize(
    ("selection", "code", "words"),
    [
        ({"ops": ["Sofmax_chances"]}, "not_found", "nearest are 'Softmax_chances'"),
        ({"ops": ["*", "*relu*"]}, "not_found", "nearest are 'Relu_active'"),
        ({"types": ["matmul"]}, "not_found", "'MatMul'"),
        ({"tensors": ["scors"]}, "not_found", "'scores'"),
        ({"steps": "5-2"}, "invalid_argument", "rising ranges"),
        ({"mode": "both"}, "invalid_argument", "input, output, all"),
        ({"every": 0}, "invalid_argument", "every"),
        ({"rate": 0}, "invalid_argument", "rate must be a number above 0"),
        ({"rate": "fast"}, "invalid_argument", "rate must be a number above 0"),
        ({"exempt": ""}, "invalid_argument", "start of a request's id"),
        ({"ops": [1]}, "invalid_argument", "list of strings"),
    ],
)
def test_a_bad_selection_is_refused(client, net, selection, code, words):
    with pytest.raises(GerundError, match=words) as caught:
        client.subscribe(net, **selection)
    assert caught.value.code == code


def test_a_rate_allows_a_burst_and_then_only_exempt_requests(client, net):
    ids = ["mine-a", *(f"other-{number}" for number in range(12)), "mine-b"]
    with client.subscribe(net, tensors=["y"], rate=1e-12, exempt="mine-") as stream:
        for request_id in ids:
            client.infer(net, image(), request_id=request_id)
        seen = [record for _ in range(10) for record in read_step(stream)]
    assert [(r.step, *r.request_ids) for r in seen] == [(n, ids[n]) for n in [*range(9), 13]]


def test_subscribers_of_one_rate_get_the_same_steps_once_their_bursts_are_spent():
    def steps(start):
        pace = Pace(2, start)
        for now in np.arange(start, 10, 0.125):
            if pace.allows_step(now):
                pace.pay_for_step()
                yield now

    for start in (0.125, 1.375):
        assert [now for now in steps(start) if now >= 7] == [7, 7.5, 8, 8.5, 9, 9.5]


def test_subscribers_are_limited_and_leave_no_trace(client, net):
    def subscribe():
        try:
            return client.subscribe(net)
        except GerundError as error:
            assert "max_subscribers" in error.message
            return None

    for _ in range(2):
        streams = [wait_until(subscribe) for _ in range(8)]
        assert subscribe() is None
        for stream in streams:
            stream.close()
    wait_until(subscribe).close()


def test_gaps_count_exactly_what_a_slow_subscriber_lost(client, net):
    steps, per_step = 60, len(every_value(transformer(), image()))
    with client.subscribe(net, ops=["*"], data="tensor", queue_bytes=100_000) as stream:
        for _ in range(steps):
            client.infer(net, image(4))
        tensors = ends = dropped = 0
        while ends < steps:
            record = stream.get(60)
            tensors += record.kind == "tensor"
            ends += (record.kind == "step_end") + record.dropped_steps
            dropped += record.dropped
        assert dropped > tensors > 0
        assert tensors + dropped == steps * per_step
        # Having caught up, it gets whole steps again.
        client.infer(net, image())
        assert [record.step for record in read_step(stream)] == [steps] * per_step


def test_a_tensor_larger_than_the_queue_arrives(client, net):
    with client.subscribe(net, tensors=["y"], data="tensor", queue_bytes=10) as stream:
        answer = client.infer(net, image(200))["y"]
        np.testing.assert_array_equal(stream.get(60).array, answer)


def test_copies_too_large_for_memory_are_counted_as_lost(client, net):
    with client.subscribe(net, tensors=["active", "again", "biased", "y"], data="tensor") as stream:
        assert client.infer(net, image(2400))["y"].shape == (2400, 36, 16)
        assert (stream.get(60).kind, stream.get(60).dropped) == ("step_end", 4)


def test_a_batch_is_one_step_and_only_its_bad_request_is_reported(client, serve):
    name = serve("batched", logarithm(), max_batch=2, max_batch_delay=50)

    def send_together(*values):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda x: client.infer(name, vector(x), request_id=str(x)), values))

    with client.subscribe(name, tensors=["y"]) as stream:
        send_together(1, 2)
        send_together(3, -1)
        (together,), *singly = (read_step(stream) for _ in range(3))
    assert (sorted(together.request_ids), together.shape) == (["1", "2"], (2,))
    kinds = {step[0].request_ids[0]: [record.kind for record in step] for step in singly}
    assert kinds == {"3": ["tensor"], "-1": ["tensor", "overflow"]}
    assert [group.count for group in client.overflows(name)] == [1]


def test_lossless_slows_the_model_and_loses_nothing(client, net):
    selection = {"ops": ["*"], "data": "tensor", "lossless": True, "queue_bytes": 1000}
    with client.subscribe(net, **selection) as stream:
        sender = threading.Thread(target=lambda: [client.infer(net, image(8)) for _ in range(20)])
        sender.start()
        steps = [read_step(stream) for _ in range(20)]
        sender.join()
    assert {len(step) for step in steps} == {len(every_value(transformer(), image()))}
    assert {record.kind for step in steps for record in step} == {"tensor"}


def test_a_lossless_subscriber_that_stalls_is_cut_off(client, serve):
    # The wait is longer than the run limit, and must not count towards it.
    net = serve("limited", transformer(), run_limit=3)
    selection = {"ops": ["*"], "data": "tensor", "lossless": True, "queue_bytes": 1000}
    with client.subscribe(net, **selection) as stream:
        for _ in range(10):
            client.infer(net, image(8))
        with pytest.raises(GerundError, match="lossless_timeout") as caught:
            list(stream)
    assert caught.value.code == "deadline_exceeded"


def test_a_subscription_follows_a_reload_and_a_crash_and_hears_of_an_unload(client, tmp_path):
    other = parse("net (float[n] x) => (float[n] y) { y = Neg(x) }")
    client.load(save(logarithm(), tmp_path / "first"), "changing")
    with (
        client.subscribe("changing", tensors=["y"], data="tensor") as stream,
        client.subscribe("changing", types=["Log"]) as stranded,
    ):
        client.infer("changing", vector(1))
        pid = client.load(save(other, tmp_path / "second"), "changing").worker_pid
        client.infer("changing", vector(2))
        (before,), (after,) = read_step(stream), read_step(stream)
        assert (before.step, before.op_type, after.step, after.op_type) == (0, "Sqrt", 1, "Neg")
        with pytest.raises(GerundError, match=r"was reloaded.*matches nothing"):
            list(stranded)

        os.kill(pid, signal.SIGKILL)
        gap = stream.get(60)
        assert (gap.kind, gap.exact) == ("gap", False)
        client.infer("changing", vector(3))
        client.unload("changing")
        (last,) = read_step(stream)
        assert (last.step, last.array.tolist()) == (2, [-3])
        with pytest.raises(GerundError, match="was unloaded") as caught:
            stream.get(60)
        assert caught.value.code == "not_found"


async def test_the_trio_client_subscribes(dump_daemon, net):
    async with AsyncClient(dump_daemon.socket) as client:
        async with client.subscribe(net, tensors=["y"], data="tensor", steps="0") as stream:
            assert await stream.get(timeout=0.01) is None
            answer = await client.infer(net, image())
            record, end = [record async for record in stream]
        np.testing.assert_array_equal(record.array, answer["y"])
        assert end.kind == "step_end"
        with pytest.raises(GerundError, match="no model is called"):
            await client.subscribe("absent")
        assert await client.overflows(net) == []
