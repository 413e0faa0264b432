"""Many requests at once: batching, and two models that share the cores."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import trio

from benchmarks.engines import Infer, Inputs, Remote, alternate, onnxruntime_engine, served
from benchmarks.models import model_path, sample_inputs
from benchmarks.setting import Setting
from gerund_client import AsyncClient

CLIENTS = 16
SECONDS = 1.5


def batching(setting: Setting) -> Iterator[str]:
    path, inputs = model_path("minilm"), sample_inputs("minilm", 1, 16)
    with (
        served(setting.daemon, path, threads=setting.threads, max_batch=CLIENTS),
        Remote(onnxruntime_engine, path, setting.threads) as onnxruntime,
    ):
        blocks = {
            "gerund": partial(trio.run, _crowd_rate, setting.daemon.socket, inputs),
            "onnxruntime": partial(onnxruntime.call, _rate, inputs),
        }
        ours, peer = alternate(blocks, setting.rounds).values()
    yield (
        f"{CLIENTS} clients on MiniLM 1×16 with batching: {ours:.0f} requests/s; ONNX Runtime in "
        f"a loop: {peer:.0f} ({ours / peer:.2f}×)."
    )


def two_models(setting: Setting) -> Iterator[str]:
    names = ("minilm", "resnet50")
    inputs = [sample_inputs(name) for name in names]
    with (
        served(setting.daemon, model_path(names[0]), "one", threads=setting.threads) as one,
        served(setting.daemon, model_path(names[1]), "two", threads=setting.threads) as two,
    ):

        def share_kept() -> float:
            alone = [one.call(_rate, inputs[0]), two.call(_rate, inputs[1])]
            one.start(_rate, inputs[0])
            two.start(_rate, inputs[1])
            return one.result() / alone[0] + two.result() / alone[1]

        (share,) = alternate({"both": share_kept}, setting.rounds).values()
    yield f"MiniLM 1×128 and ResNet-50, both busy, keep {share:.0%} of their throughput in turn."


def _rate(infer: Infer, inputs: Inputs) -> float:
    infer(inputs)
    count, started = 0, time.perf_counter()
    while time.perf_counter() < started + SECONDS:
        infer(inputs)
        count += 1
    return count / (time.perf_counter() - started)


async def _crowd_rate(socket: Path, inputs: Inputs) -> float:
    answered = 0
    started = time.perf_counter()

    async def ask() -> None:
        nonlocal answered
        async with AsyncClient(socket) as client:
            while time.perf_counter() < started + SECONDS:
                await client.infer("model", inputs)
                answered += 1

    async with trio.open_nursery() as nursery:
        for _ in range(CLIENTS):
            nursery.start_soon(ask)
    return answered / (time.perf_counter() - started)
