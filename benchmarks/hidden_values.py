"""What it costs a busy MiniLM to show the values that fusion hid."""

import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.models import model_path, sample_inputs
from benchmarks.setting import Setting
from gerund.graph import Array
from gerund_client import Client

SELECTIONS: Mapping[str, Mapping[str, Any]] = {
    "--type Softmax": {"types": ["Softmax"]},
    "--op '*'": {"ops": ["*"]},
    "--op '*' --data tensor": {"ops": ["*"], "data": "tensor"},
}
# Long enough for the first steps and the saved budget to go, and for kernels to be compiled.
WARM_UP_SECONDS = 6
TIMED_SECONDS = 3


def hidden_values(setting: Setting) -> Iterator[str]:
    inputs = sample_inputs("minilm")
    with setting.daemon.client() as client:
        client.load(model_path("minilm"), "watched", threads=setting.threads)
        for label, selection in SELECTIONS.items():
            yield f"{label:<24}{_measure(client, inputs, selection)}"
        client.unload("watched")


def _measure(client: Client, inputs: Mapping[str, Array], selection: Mapping[str, Any]) -> str:
    """Mean times, since the steps that are captured take far longer than the others."""
    answer = {name: array.tobytes() for name, array in client.infer("watched", inputs).items()}

    def busy(seconds: float, stream: Any = None) -> tuple[float, float]:
        """A request's time, and the share of the steps that were captured."""
        started, requests, captured, missed = time.perf_counter(), 0, 0, 0
        while (elapsed := time.perf_counter() - started) < seconds:
            result = client.infer("watched", inputs)
            if any(result[name].tobytes() != expected for name, expected in answer.items()):
                raise AssertionError("looking changed an answer")
            requests += 1
            while stream and (record := stream.get(0)):
                captured += record.kind == "step_end"
                missed += record.dropped_steps
        return elapsed / requests, captured / max(1, captured + missed)

    before, _ = busy(TIMED_SECONDS / 2)
    with client.subscribe("watched", **selection) as stream:
        busy(WARM_UP_SECONDS, stream)
        watched, share = busy(TIMED_SECONDS, stream)
    after, _ = busy(TIMED_SECONDS / 2)
    return f"{watched / statistics.fmean((before, after)) - 1:+.0%}, {share:.0%} of steps captured"
