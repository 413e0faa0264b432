"""The same faults through every front end the same way, and leave nothing behind."""

import os
import signal
from contextlib import ExitStack, closing

import numpy as np
import pytest

from tests.daemon.fronts import FRONTS, FrontsDaemon
from tests.daemon.harness import PATIENCE, wait_until
from tests.daemon.support import fails, info_of, limited, paused, x_of

BUDGET = 3_000_000
LIMITS = f"max_held_bytes = {BUDGET}\nmax_queue_depth = 2"
ENDLESS = {"n": np.array(2**62), **x_of(0)}


@pytest.fixture(scope="module")
def daemon(gem):
    with FrontsDaemon(limits=LIMITS) as daemon:
        with daemon.client() as client:
            for name in ("double", "count", "fill"):
                client.load(gem(name), device="emulator")
        yield daemon


@pytest.fixture(params=FRONTS)
def send(request, daemon, client):
    """Sends a request on a connection of its own. Afterwards the daemon must be as it was."""
    with ExitStack() as stack:

        def send(*arguments, **options):
            return stack.enter_context(
                closing(FRONTS[request.param](daemon, *arguments, **options))
            )

        yield send
    wait_until(lambda: held(client) == 0)
    with closing(FRONTS[request.param](daemon, "double", x_of(1, 2))) as last:
        assert last.outputs()["y"].tolist() == [2, 4]
    assert "internal_error" not in daemon.log()


def held(client):
    return client.status()["held_bytes"]


def worker_paused(client, name="double"):
    return paused(info_of(client, name).worker_pid)


def until_queued(client, count, name="double"):
    wait_until(lambda: info_of(client, name).queued == count)


def floats(size):
    return {"x": np.ones(size // 4, np.float32)}


def test_wrong_requests_are_refused_and_counted(send, client):
    before = info_of(client, "double")
    with fails("not_found", "'absent'"):
        send("absent", x_of(1)).outputs()
    with fails("invalid_argument", "'x'"):
        send("double", {"x": np.array([1])}).outputs()
    send("double", x_of(1)).outputs()
    after = info_of(client, "double")
    assert (after.requests - before.requests, after.failures - before.failures) == (2, 1)


def test_a_deadline_passes_while_running_and_while_waiting(send, client):
    with worker_paused(client):
        for _ in range(2):
            with fails("deadline_exceeded"):
                send("double", x_of(1), timeout=0.05).outputs()


def test_a_client_that_leaves_frees_the_queue_and_the_worker(send, client):
    first = send("count", ENDLESS)
    wait_until(lambda: held(client) > 0)
    second = send("count", ENDLESS)
    until_queued(client, 1, "count")
    second.close()
    until_queued(client, 0, "count")
    first.close()
    assert send("count", ENDLESS | {"n": np.array(3)}).outputs()["y"].tolist() == [3]
    assert info_of(client, "count").restarts == 0


def test_a_full_queue_refuses_only_the_newcomer(send, client):
    with worker_paused(client):
        accepted = [send("double", x_of(value)) for value in range(3)]
        until_queued(client, 2)
        with fails("overloaded", "max_queue_depth"):
            send("double", x_of(9)).outputs()
    assert [request.outputs()["y"].tolist() for request in accepted] == [[0], [2], [4]]


def test_a_request_is_counted_once_against_the_budget(send, client):
    size = BUDGET * 6 // 10
    with worker_paused(client):
        # Behind another request it stays in the queue, whole.
        send("double", x_of(1))
        wait_until(lambda: held(client) == 4)
        queued = send("double", floats(size))
        until_queued(client, 1)
        assert held(client) == 4 + size
        with fails("overloaded", "max_held_bytes"):
            send("double", floats(size)).outputs()
    assert (queued.outputs()["y"] == 2).all()
    wait_until(lambda: held(client) == 0)
    with worker_paused(client):
        # Alone, it waits half written in the worker's socket.
        lone = send("double", floats(size))
        wait_until(lambda: held(client) == size)
    assert lone.outputs()["y"].size == size // 4


def test_a_request_that_can_never_fit_is_not_told_to_retry(send):
    with fails("resource_exhausted", f"max_held_bytes is {BUDGET}"):
        send("double", floats(BUDGET + 4)).outputs()


def test_a_crash_fails_only_the_running_request(send, client):
    worker = info_of(client, "double").worker_pid
    with paused(worker):
        running = send("double", x_of(1))
        wait_until(lambda: held(client) == 4)
        waiting = send("double", x_of(2))
        until_queued(client, 1)
        os.kill(worker, signal.SIGKILL)
    with fails("worker_failed"):
        running.outputs()
    assert waiting.outputs()["y"].tolist() == [4]


def test_a_request_cut_in_half_holds_nothing(send, client):
    request = send("double", floats(400_000), half=True)
    wait_until(lambda: held(client) > 100_000)
    request.close()


def test_a_stalled_request_and_an_unread_answer_time_out(send, daemon, client):
    served = info_of(client, "fill").requests
    with limited(daemon, io_timeout=0.3):
        with fails("deadline_exceeded", "io_timeout"):
            send("double", floats(400_000), half=True).outputs()
        send("fill", {"n": np.array([2_000_000])})
        wait_until(lambda: info_of(client, "fill").requests > served)
        wait_until(lambda: held(client) == 0)


def test_stopping_finishes_accepted_requests_and_refuses_new_ones(gem):
    with FrontsDaemon() as daemon, daemon.client() as client, ExitStack() as stack:
        client.load(gem("double"), device="emulator")

        def send_to_each(inputs):
            requests = [front(daemon, "double", inputs) for front in FRONTS.values()]
            return [stack.enter_context(closing(request)) for request in requests]

        with worker_paused(client):
            accepted = send_to_each(floats(400_000))
            until_queued(client, len(FRONTS) - 1)
            daemon.process.terminate()
            wait_until(lambda: "event=stopping" in daemon.log())
            for late in send_to_each(x_of(1)):
                with fails("unavailable", "stopping"):
                    late.outputs()
        for request in accepted:
            assert request.outputs()["y"].tolist() == [2] * 100_000
        assert daemon.process.wait(PATIENCE) == 0
