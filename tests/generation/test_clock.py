"""The run limit and draining, on a simulated clock with a pretend worker."""

import pytest
import trio

from gerund.wire.generation import GenerationRequest
from tests.daemon.simulation import RUN_SECONDS, Simulation, load
from tests.daemon.support import fails


async def generate(gateway, tokens):
    request = GenerationRequest([1], max_tokens=tokens)
    with gateway.claim() as claim, gateway.generate("m", request, claim) as answer:
        return (await answer.result())[0]["completion_tokens"]


@pytest.fixture
async def gateway(monkeypatch, tmp_path):
    async with Simulation(monkeypatch).daemon(tmp_path, "drain_timeout = 10") as gateway:
        yield gateway


async def test_the_run_limit_is_for_each_step(autojump_clock, gateway):
    await load(gateway, "m", 1, run_limit=2 * RUN_SECONDS)
    assert await generate(gateway, 20) == 20
    await load(gateway, "m", 1, run_limit=RUN_SECONDS / 2)
    with fails("worker_failed", "run limit"):
        await generate(gateway, 20)


async def test_a_request_is_not_checked_again_on_the_loop(autojump_clock, gateway, monkeypatch):
    await load(gateway, "m", 1)
    checked, check = [], GenerationRequest.__post_init__
    monkeypatch.setattr(GenerationRequest, "__post_init__", lambda r: checked.append(check(r)))
    assert (await generate(gateway, 2), len(checked)) == (2, 1)


async def test_a_stop_waits_for_a_generation_until_the_drain_timeout(autojump_clock, gateway):
    async def too_long():
        with fails("unavailable", "was stopped"):
            await generate(gateway, 1000)

    async def short():
        assert await generate(gateway, 20) == 20

    await load(gateway, "m", 1)
    async with trio.open_nursery() as nursery:
        for task in (short, too_long):
            nursery.start_soon(task)
            await trio.sleep(RUN_SECONDS)
        started = trio.current_time()
        await gateway.drain()
    assert trio.current_time() - started == pytest.approx(10, abs=0.1)
