"""Prometheus metrics. Labels come from loaded models and fixed sets, never from a request."""

from collections.abc import Iterator
from http import HTTPStatus

import trio
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from gerund.errors import Code
from gerund_daemon.frontends.http.messages import Request, Response
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.serving.observer import Observer

_SECONDS = (*(step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)), 100)
_BATCH_SIZES = tuple(2**power for power in range(9))


class Metrics(Observer):
    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "gerund", registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            rounded = [round(bound, 6) for bound in buckets]
            return Histogram(name, text, ["model"], "gerund", registry=registry, buckets=rounded)

        self._http = counter("http_responses", "HTTP responses.", "status")
        self._requests = counter("requests", "Inference requests, by outcome.", "model", "code")
        self._overflows = counter("overflows", "Requests that tripped the guard.", "model")
        self._dropped = counter("dropped_records", "Records lost to slow subscribers.", "model")
        self._restarts = counter("worker_restarts", "Workers that crashed or overran.", "model")
        self._queue = histogram("queue_seconds", "Time that a request waited.", _SECONDS)
        self._compute = histogram("compute_seconds", "Time that a request ran.", _SECONDS)
        self._batch = histogram("batch_size", "Requests that ran as one.", _BATCH_SIZES)
        self._by_model = (
            *(self._overflows, self._dropped, self._restarts),
            *(self._queue, self._compute, self._batch),
        )

    def http_answered(self, status: HTTPStatus) -> None:
        self._http.labels(status.value).inc()

    def request_finished(
        self, model: str, code: str, queue_time: float, compute_time: float, tripped: bool
    ) -> None:
        self._requests.labels(model, code).inc()
        if code == "ok":
            self._queue.labels(model).observe(queue_time)
            self._compute.labels(model).observe(compute_time)
        if tripped:
            self._overflows.labels(model).inc()

    def batch_started(self, model: str, size: int) -> None:
        self._batch.labels(model).observe(size)

    def worker_lost(self, model: str) -> None:
        self._restarts.labels(model).inc()

    def records_dropped(self, model: str, count: int) -> None:
        self._dropped.labels(model).inc(count)

    def model_unloaded(self, model: str) -> None:
        for metric in self._by_model:
            metric.remove(model)
        for code in ("ok", *Code):
            self._requests.remove(model, code)

    async def scrape(self, request: Request) -> Response:
        snapshot = _Snapshot(list(self._read_state()), self._registry)
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        text = await trio.to_thread.run_sync(encode, snapshot)
        return Response([text], {"content-type": content_type})

    def _read_state(self) -> Iterator[Metric]:
        models = [model for model in self._manager.list() if model.state != "stored"]
        for model in models:
            # A series that starts at zero lets `increase` see its first event.
            self._requests.labels(model.name, "ok")
            for metric in self._by_model:
                metric.labels(model.name)
        rows = {
            model.name: {"ready": model.state == "ready", "queued": model.queued} | model.plan_cache
            for model in models
        }
        for kind, name, key, text in (
            (GaugeMetricFamily, "model_ready", "ready", "1 if the model can serve."),
            (GaugeMetricFamily, "queued_requests", "queued", "Requests that wait."),
            (GaugeMetricFamily, "plan_cache_plans", "plans", "Plans in the cache."),
            (CounterMetricFamily, "plan_cache_hits", "hits", "Runs that found their plan."),
            (CounterMetricFamily, "plan_cache_misses", "misses", "Plans that were made."),
        ):
            family = kind(f"gerund_{name}", text, labels=["model"])
            for model_name, row in rows.items():
                if key in row:
                    family.add_metric([model_name], row[key])
            yield family
        held = self._manager.budget.held
        yield GaugeMetricFamily("gerund_held_bytes", "Bytes of requests and replies held.", held)


class _Snapshot(Collector):
    """What was read on the event loop, and the counters, for the thread that writes the text."""

    def __init__(self, state: list[Metric], counters: Collector) -> None:
        self._state = state
        self._counters = counters

    def collect(self) -> Iterator[Metric]:
        yield from self._state
        for family in self._counters.collect():
            # The library's own switch for these start times is process-wide.
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
            yield family
