import socket
from types import SimpleNamespace

import trio

from gerund.wire.link import Link
from gerund_daemon.serving.budget import Budget
from gerund_daemon.serving.channel import Channel
from gerund_daemon.serving.process import Worker


async def test_a_daemon_that_stood_still_reads_the_answer_before_it_blames_the_worker(mock_clock):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        worker = Worker(SimpleNamespace(pid=0), Channel(ours, Budget(1 << 20)))
        overdue = trio.Event()

        async def watch():
            await worker.wait_overdue(lambda: 1.0)
            overdue.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            nursery.start_soon(worker.ask, "ping", {})
            await trio.testing.wait_all_tasks_blocked()
            Link(theirs).send({"id": 1, "result": {}})
            mock_clock.jump(10)
            await trio.testing.wait_all_tasks_blocked()
            nursery.start_soon(worker.listen, None, None)
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(10)
            await trio.testing.wait_all_tasks_blocked()
            assert not overdue.is_set()

            nursery.start_soon(worker.ask, "ping", {})
            mock_clock.autojump_threshold = 0
            await overdue.wait()
            nursery.cancel_scope.cancel()
