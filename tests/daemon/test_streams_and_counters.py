"""Answers that come as streams, and the counters behind the statistics, with pretend workers."""

import socket
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
import trio

from gerund.errors import GerundError
from gerund.wire.codec import Decoder, Encoder
from gerund.wire.messages import hello
from gerund.wire.tensors import pack
from gerund_daemon.frontends.http.connection import HttpFront
from gerund_daemon.frontends.http.messages import EVENT_STREAM, Response
from gerund_daemon.frontends.http.routing import Route, Router
from gerund_daemon.frontends.socket.connection import Connection
from gerund_daemon.frontends.tcp import Listeners, TcpServer
from gerund_daemon.system.access import Peer
from tests.daemon.simulation import RUN_SECONDS, Simulation, load, rows_of
from tests.daemon.support import fails


@pytest.fixture
def simulation(monkeypatch):
    return Simulation(monkeypatch)


@pytest.fixture
async def gateway(simulation, tmp_path):
    async with simulation.daemon(tmp_path, "max_held_bytes = 10_000") as gateway:
        await load(gateway, "triple", 3)
        yield gateway
        await trio.testing.wait_all_tasks_blocked()
        assert gateway.manager.budget.held == gateway.manager.budget.open_requests == 0


def with_items(count):
    descriptions, buffers = pack(rows_of(5) | {"items": np.array(count)})
    return {"inputs": descriptions}, buffers


async def test_items_arrive_one_by_one_before_the_result(autojump_clock, gateway):
    started = trio.current_time()
    with gateway.claim() as claim, gateway.stream("triple", *with_items(3), claim) as answer:
        items = [(*item, trio.current_time() - started) async for item in answer]
        _, payload = await answer.result()
    assert items == [({"number": n}, b"%d" % n, (n + 1) * RUN_SECONDS) for n in range(3)]
    assert np.frombuffer(payload, np.int64) == [15]


async def test_a_stream_that_is_not_read_ends_at_the_budget(autojump_clock, gateway):
    numbers = []
    with gateway.claim() as claim, gateway.stream("triple", *with_items(40), claim) as answer:
        await trio.sleep(50 * RUN_SECONDS)
        assert 9000 < gateway.manager.budget.held <= 10_000
        with fails("resource_exhausted", "read too slowly.*max_held_bytes"):
            async for item, _ in answer:
                numbers.append(item["number"])
    assert numbers == list(range(16))


async def test_the_socket_passes_items_on_under_their_call_s_id(autojump_clock, gateway, nursery):
    ours, theirs = socket.socketpair()
    nursery.start_soon(Connection(theirs, Peer.of(theirs), gateway, {}).serve)
    request, buffers = with_items(2)
    payload, encode = b"".join(buffers), Encoder().encode
    request |= {"id": 7, "op": "infer", "model": "triple"}
    with ours:
        ours.sendall(encode(hello()) + encode(request, len(payload)) + payload)
        await trio.sleep(4 * RUN_SECONDS)
        _, first, second, last = (frame.header for frame in Decoder().feed(ours.recv(1 << 16)))
    assert [first, second] == [{"id": 7, "item": {"number": n}} for n in range(2)]
    assert (last["id"], "result" in last) == (7, True)


@pytest.fixture
async def events(gateway, nursery):
    """Asks a route for server-sent events, one for each item, and gives the connection."""

    async def handle(request):
        async def pieces():
            with gateway.stream(request.model, *with_items(2), request.claim) as answer:
                async for _, payload in answer:
                    yield b"data: %b\n\n" % payload

        return Response(headers={"content-type": EVENT_STREAM}, stream=pieces())

    async def ask(model):
        stream = await trio.open_tcp_stream(*listener.getsockname())
        await stream.send_all(
            b"GET /%b HTTP/1.1\r\nHost: a\r\nAccept-Encoding: gzip\r\n\r\n" % model
        )
        return stream

    front = HttpFront(gateway, Router([Route("GET", "/(?P<model>.+)", handle)]), Counter(), True)
    server = TcpServer("HTTP", lambda: gateway.manager.settings.limits, front.serve, front.refuse)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        nursery.start_soon(server.run, Listeners([listener], True))
        yield ask
        nursery.cancel_scope.cancel()
        await trio.testing.wait_all_tasks_blocked()


async def read_until(stream, end):
    data = b""
    while not data.endswith(end) and (piece := await stream.receive_some()):
        data += piece
    return data


async def first_event(clock, gateway, stream):
    """The clock stands still but for one run, so the event cannot have waited for the next."""
    while not gateway.manager.counters()["triple"].batch_sizes.count:
        await trio.testing.wait_all_tasks_blocked()
    await trio.testing.wait_all_tasks_blocked()
    clock.jump(RUN_SECONDS)
    return await read_until(stream, b"data: 0\n\n\r\n")


async def test_http_sends_each_event_as_it_comes(mock_clock, gateway, events):
    async with await events(b"absent") as stream:
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 404")
    async with await events(b"triple") as stream:
        head = await first_event(mock_clock, gateway, stream)
        assert b"transfer-encoding: chunked" in head and b"gzip" not in head
        mock_clock.autojump_threshold = 0.01
        assert await read_until(stream, b"0\r\n\r\n") == b"9\r\ndata: 1\n\n\r\n0\r\n\r\n"


async def test_a_client_that_leaves_between_events_cancels_the_job(mock_clock, gateway, events):
    async with await events(b"triple") as stream:
        await first_event(mock_clock, gateway, stream)
    while not gateway.manager.counters()["triple"].outcomes["cancelled"]:
        await trio.testing.wait_all_tasks_blocked()
    mock_clock.autojump_threshold = 0.01


async def test_a_stream_that_fails_lacks_its_last_chunk(mock_clock, simulation, gateway, events):
    async with await events(b"triple") as stream:
        await first_event(mock_clock, gateway, stream)
        simulation.workers[gateway.manager.info("triple").worker_pid].scope.cancel()
        assert await stream.receive_some() == b""
    mock_clock.autojump_threshold = 0.01


async def test_an_idle_connection_is_closed_after_75_seconds(mock_clock, events):
    async with await events(b"absent") as stream:
        await read_until(stream, b"}")
        started, mock_clock.autojump_threshold = trio.current_time(), 0.01
        assert await stream.receive_some() == b""
        assert trio.current_time() - started >= 75


async def test_counters_add_up_over_batches_failures_and_a_swap(autojump_clock, gateway):
    async def infer(rows, timeout=None):
        with gateway.claim() as claim, suppress(GerundError):
            await gateway.infer("triple", rows_of(1, rows), claim, timeout=timeout)

    await infer(5)
    await load(gateway, "triple", 3, max_batch=4, max_batch_delay=1.0)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(infer, 2)
        nursery.start_soon(infer, 2)
    await infer(3, timeout=0.125)
    await infer(2)

    counters = gateway.manager.counters()["triple"]
    assert counters.outcomes == {"ok": 4, "deadline_exceeded": 1}
    # A model that is not batched makes one inference of any request.
    assert counters.inferences == 1 + 2 + 2 + 2
    runs = {size: (runs.count, runs.seconds) for size, runs in counters.executions.items()}
    assert runs == dict.fromkeys((1, 4, 3, 2), (1, RUN_SECONDS))
    assert (counters.queue_seconds.total, counters.compute_seconds.total) == (1, 4 * RUN_SECONDS)
    assert (counters.succeeded.seconds, counters.failed.seconds) == (1 + 4 * RUN_SECONDS, 0.125)
