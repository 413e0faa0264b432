"""Whether a verified load stops planted faults, and a watch notices only shifted inputs."""

import random
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from benchmarks.models import model_path, sample_inputs
from benchmarks.planted_faults import TRIALS_PER_MODEL, fault_sites, plant
from benchmarks.setting import Setting
from gerund.compiler import compile_model
from gerund.errors import Code, GerundError
from gerund.graph import Array
from tests.cli.gectl import gectl
from tests.daemon.harness import Daemon
from tests.debug.gectl_process import Watching
from tests.debug.networks import save, transformer

RECORDED_REQUESTS = 3
BASELINE_REQUESTS, ORDINARY_REQUESTS = 100, 10_000
# Of inputs whose elements have a standard deviation of 1: what is added, and the factor.
SHIFTS = ((0.1, 1.0), (0.0, 1.1), (1.0, 1.0))


def _record(daemon: Daemon, name: str, requests: list[Mapping[str, Array]], out: Path) -> None:
    with Watching(daemon, "record", name, "--out", out, "--count", len(requests)) as recorder:
        _send(daemon, name, requests)
        recorder.text()


def _send(daemon: Daemon, name: str, requests: Iterable[Mapping[str, Array]]) -> None:
    with daemon.client() as client:
        for number, inputs in enumerate(requests, 1):
            client.infer(name, inputs, request_id=str(number))


def verified_loads(setting: Setting) -> Iterator[str]:
    """The faults are those of `planted_faults`."""
    rng = random.Random(0)
    for model in ("minilm", "resnet50"):
        path = model_path(model)
        with setting.daemon.client() as client, tempfile.TemporaryDirectory() as folder:
            traffic, faulty = Path(folder, "traffic"), Path(folder, "faulty.onnx")
            client.load(path, model, threads=setting.threads)
            requests = [sample_inputs(model, length=32, seed=n) for n in range(RECORDED_REQUESTS)]
            _record(setting.daemon, model, requests, traffic)
            again = client.load(path, model, threads=setting.threads, verify=traffic)
            yield f"{model}, unchanged: passes, with {again.verified}"
            sites = fault_sites(compile_model(path, optimisation=0).source)
            for name, index in rng.sample(sites, TRIALS_PER_MODEL):
                plant(path, faulty, name, index)
                try:
                    loaded = client.load(faulty, model, threads=setting.threads, verify=traffic)
                except GerundError as error:
                    if error.code != Code.VERIFICATION_FAILED:
                        raise
                    yield f"{model}, {name}: stopped. {error.message.splitlines()[-1]}"
                else:
                    yield f"{model}, {name}: LOADED, with {loaded.verified}"
                    client.load(path, model, threads=setting.threads)
            client.unload(model)


def drift(setting: Setting) -> Iterator[str]:
    """Two watches on a small transformer: on its inputs and outputs, and on its products."""
    daemon, rng = setting.daemon, np.random.default_rng(0)

    def requests(count: int, shift: float = 0, factor: float = 1) -> list[Mapping[str, Array]]:
        images = rng.standard_normal((count, 1, 8, 6, 6), np.float32) * factor + shift
        return [{"image": image} for image in images]

    def watch(*options: object) -> list[dict[str, int]]:
        return gectl("watch", "net", *options, "--json", "--socket", daemon.socket).json

    with daemon.client() as client, tempfile.TemporaryDirectory() as folder:
        client.load(save(transformer(), Path(folder, "net")), threads=1)
        _record(daemon, "net", requests(BASELINE_REQUESTS), Path(folder))
        watch("--baseline", folder, "--store")
        watch("--baseline", folder, "--store", "--type", "Conv", "--type", "MatMul")
        _send(daemon, "net", requests(ORDINARY_REQUESTS))
        for found in watch("--list"):
            yield f"Ordinary requests: {found['checked']:,} checked, {found['hits']} hits"
        for shift, factor in SHIFTS:
            _send(daemon, "net", requests(100, shift, factor))
            # The worker answers this once it has checked them all.
            watch("--list")
            groups = client.overflows("net", clear=True)
            ids = [int(report.request_ids[0]) for group in groups for report in group.reports]
            yield f"Inputs × {factor} + {shift}: first hit at request {min(ids, default=None)}"
            # Those that still meet shifted requests in their window are not counted.
            _send(daemon, "net", requests(100))
            watch("--list")
            client.overflows("net", clear=True)
        client.unload("net")
