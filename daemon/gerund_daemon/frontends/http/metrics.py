"""Prometheus metrics. Labels come from loaded models and fixed sets, never from a request."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

import trio
from prometheus_client import ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gerund_daemon.frontends.http.messages import Request, Response
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.serving.counters import Counters, Histogram

# A metric's name, the attribute of Counters that it shows, and its help text.
_TOTALS = (
    ("overflows", "overflows", "Requests that tripped the guard."),
    ("watch_hits", "watch_hits", "Times that a run tripped a watch."),
    ("dropped_records", "dropped_records", "Records lost to slow subscribers."),
    ("worker_restarts", "lost_workers", "Workers that crashed, were stopped or overran."),
)
_HISTOGRAMS = (
    ("queue_seconds", "queue_seconds", "Time that a request waited."),
    ("compute_seconds", "compute_seconds", "Time that a request ran."),
    ("batch_size", "batch_sizes", "Requests that ran as one."),
    ("first_token_seconds", "first_token_seconds", "Time to a generation's first token."),
)
_TOKENS = (
    ("prompt", "Tokens in the prompts of generations."),
    ("cached", "Prompt tokens that were found in a cache."),
    ("generated", "Tokens that were generated."),
)
_STATE = (
    (GaugeMetricFamily, "model_ready", "ready", "1 if the model can serve."),
    (GaugeMetricFamily, "queued_requests", "queued", "Requests that wait."),
    (GaugeMetricFamily, "plan_cache_plans", "plans", "Plans in the cache."),
    (CounterMetricFamily, "plan_cache_hits", "hits", "Runs that found their plan."),
    (CounterMetricFamily, "plan_cache_misses", "misses", "Plans that were made."),
    (GaugeMetricFamily, "running_sequences", "running", "Sequences that take part in steps."),
    (GaugeMetricFamily, "waiting_sequences", "waiting", "Sequences that wait for a cache."),
    (GaugeMetricFamily, "cache_bytes", "cache_bytes", "Key/value caches of running sequences."),
    (GaugeMetricFamily, "idle_cache_bytes", "idle_cache_bytes", "Caches kept for later prompts."),
)


class Metrics:
    def __init__(
        self, manager: ModelManager, statuses: Counter[int], connections: Callable[[], int]
    ) -> None:
        self._manager = manager
        self._statuses = statuses
        self._connections = connections
        self._process = ProcessCollector(registry=None)

    async def scrape(self, request: Request) -> Response:
        counters = self._manager.counters()
        families = [*_counted(counters), *self._model_state(), *self._daemon_state()]
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        text = await trio.to_thread.run_sync(encode, _Snapshot(families, self._process))
        return Response([text], {"content-type": content_type})

    def _model_state(self) -> Iterator[Metric]:
        rows = {
            model.name: {"ready": model.state == "ready", "queued": model.queued} | model.plan_cache
            for model in self._manager.list()
            if model.state != "stored"
        }
        for model_name, usage in self._manager.generation_usage().items():
            rows[model_name] |= usage
        for kind, name, key, text in _STATE:
            family = kind(f"gerund_{name}", text, labels=["model"])
            for model_name, row in rows.items():
                if key in row:
                    family.add_metric([model_name], row[key])
            yield family

    def _daemon_state(self) -> Iterator[Metric]:
        for name, text, value in (
            ("held_bytes", "Bytes of requests and replies held.", self._manager.budget.held),
            ("http_connections", "Open HTTP connections.", self._connections()),
            ("tasks", "Tasks in the event loop.", trio.lowlevel.current_statistics().tasks_living),
        ):
            yield GaugeMetricFamily(f"gerund_{name}", text, value)
        family = CounterMetricFamily("gerund_http_responses", "HTTP responses.", labels=["status"])
        for status, count in sorted(self._statuses.items()):
            family.add_metric([f"{status:d}"], count)
        yield family


def _counted(models: Mapping[str, Counters]) -> Iterator[Metric]:
    requests = CounterMetricFamily(
        "gerund_requests", "Inference requests, by outcome.", labels=["model", "code"]
    )
    for model, counters in models.items():
        for code, count in counters.outcomes.items():
            requests.add_metric([model, code], count)
    yield requests
    for name, attribute, text in _TOTALS:
        totals = CounterMetricFamily(f"gerund_{name}", text, labels=["model"])
        for model, counters in models.items():
            totals.add_metric([model], getattr(counters, attribute))
        yield totals
    for kind, text in _TOKENS:
        tokens = CounterMetricFamily(f"gerund_{kind}_tokens", text, labels=["model"])
        for model, counters in models.items():
            tokens.add_metric([model], counters.tokens[kind])
        yield tokens
    for name, attribute, text in _HISTOGRAMS:
        family = HistogramMetricFamily(f"gerund_{name}", text, labels=["model"])
        for model, counters in models.items():
            histogram: Histogram = getattr(counters, attribute)
            bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric([model], buckets, histogram.total)
        yield family


class _Snapshot(Collector):
    """What was read on the event loop, for the thread that writes the text."""

    def __init__(self, families: list[Metric], process: Collector) -> None:
        self._families = families
        self._process = process

    def collect(self) -> Iterator[Metric]:
        yield from self._families
        yield from self._process.collect()
