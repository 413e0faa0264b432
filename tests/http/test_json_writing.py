"""A long JSON answer is written in a thread, which a client's leaving or a stop must end."""

import trio

from gerund_daemon.frontends.http.json_bodies import write_json


async def test_cancelling_stops_the_writing():
    written = []

    class Numbers(list):
        def __iter__(self):
            for number in range(100):
                if number == 3:
                    trio.from_thread.run_sync(scope.cancel)
                written.append(number)
                yield number

    with trio.CancelScope() as scope:
        await write_json(lambda: Numbers([0]))
    assert (scope.cancelled_caught, written) == (True, [0, 1, 2, 3])
