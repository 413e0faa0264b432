import numpy as np
import pytest

from gerund.errors import GerundError
from gerund.wire.models import ModelOptions
from gerund_daemon.serving.batching import JobQueue
from gerund_daemon.serving.jobs import Job
from tests.daemon.support import Raw, fails, info_of, paused

MODELS = {"lookup": {"max_batch": 4, "max_batch_delay": 0.01, "device": "cpu"}}


def together(daemon, client, *requests):
    """The replies to requests that are all queued before the first can run."""
    with Raw(daemon) as raw:
        with paused(info_of(client, "lookup").worker_pid):
            raw.infer(100, "lookup", {"ids": np.ones((4, 9), np.int64)})
            for call_id, ids in enumerate(requests):
                raw.infer(call_id, "lookup", {"ids": np.array(ids)}, request_id=f"r{call_id}")
            raw.settle()
        return [raw.reply(call_id) for call_id in range(len(requests))]


def values(frame):
    return np.frombuffer(frame.payload, np.float32).tolist()


def test_equal_shapes_run_as_one_up_to_the_rows_allowed(daemon, client):
    single, pair = [[1, 2]], [[3], [2]]
    replies = together(daemon, client, single, pair, [[3, 3]], pair, pair, [[2, 1]], [[1, 1, 1]])
    assert [reply.header["result"]["batch_size"] for reply in replies] == [3, 2, 3, 2, 1, 3, 1]
    assert [values(reply) for reply in replies] == [
        *([1, 0.5], [0.25, 0.5], [0.25, 0.25], [0.25, 0.5], [0.25, 0.5], [0.5, 1], [1, 1, 1])
    ]
    assert replies[1].header["result"]["outputs"]["y"]["shape"] == [2, 1]


def test_a_bad_request_fails_alone(daemon, client):
    good, bad, also_good = together(daemon, client, [[1]], [[7]], [[2]])
    assert (values(good), values(also_good)) == ([1], [0.5])
    assert "Gather" in bad.header["error"]["message"]


def test_an_overflow_is_blamed_on_its_own_request(daemon, client):
    replies = together(daemon, client, [[1]], [[0]], [[2]])
    assert ["tripped" in reply.header["result"] for reply in replies] == [False, True, False]
    assert [values(reply) for reply in replies] == [[1], [np.inf], [0.5]]


def test_a_model_that_mixes_rows_is_refused_by_operator(client, gem):
    with pytest.raises(GerundError, match="Softmax"):
        client.load(gem("across_rows"), max_batch=2, device="emulator")
    assert [info.name for info in client.list()] == ["lookup"]


def test_non_finite_outputs_can_be_made_an_error(client, gem):
    client.load(gem("lookup"), name="strict", device="emulator", reject_non_finite=True)
    with fails("non_finite", "'y'"):
        client.infer("strict", {"ids": [[0]]})
    assert client.infer("strict", {"ids": [[2]]})["y"] == [[0.5]]
    client.unload("strict")


def job_at(arrived, timeout=np.inf):
    inputs = {"x": {"dtype": "float32", "shape": [1, 3]}}
    return Job({"op": "infer", "inputs": inputs}, (), (), 0, None, timeout, None, arrived=arrived)


def test_a_batch_waits_for_the_delay_or_until_it_is_full():
    queue = JobQueue(ModelOptions(max_batch=2, max_batch_delay=1))
    queue.add(first := job_at(10))
    assert (queue.next_batch(10.9), queue.next_batch(11)) == ([], [first])
    queue.add(second := job_at(10))
    assert queue.next_batch(10) == [first, second]
    queue = JobQueue(ModelOptions(max_batch=2, max_batch_delay=1))
    queue.add(job_at(10, timeout=0.5))
    assert queue.due() == 10.25


def test_requests_do_not_share_out_the_rows_of_a_default_input(raw, client, gem):
    client.load(gem("offset"), device="emulator", max_batch=2, max_batch_delay=60)
    for call_id in (1, 2):
        raw.infer(call_id, "offset", {"x": np.ones((1, 1), np.float32)})
    # As each would alone: the default has two rows.
    assert raw.floats(1) == raw.floats(2) == [11, 21]
    client.unload("offset")
