"""The daemon's models as one page has followed them: their rates, and what befell them."""

import time
from collections import deque
from collections.abc import Iterator

from gerund.errors import GerundError
from gerund.wire.codec import Fields
from gerund.wire.models import ModelInfo
from gerund_client import AsyncClient
from gerund_client.cli.text import bytes_text, duration_text

_ANSWER_SECONDS = 5
# Rates and latencies are over this many polls.
_WINDOW = 6
_MOST_NOTICES = 3


class Roster:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self.models: dict[str, ModelInfo] = {}
        # Why the daemon did not answer the last poll.
        self.problem = ""
        self.notices = deque[Fields](maxlen=_MOST_NOTICES)
        self._polls = deque[tuple[float, dict[str, ModelInfo]]](maxlen=_WINDOW)
        self._status: Fields | None = None

    @property
    def has_polled(self) -> bool:
        return bool(self._status or self.problem)

    async def poll(self) -> None:
        try:
            status = await self._client.status(timeout=_ANSWER_SECONDS)
        except GerundError as error:
            self.problem = error.message
            return
        models = {model["name"]: ModelInfo.from_wire(model) for model in status["models"]}
        before, self._status, self.problem = self._status, status, ""
        if before and (status["pid"] != before["pid"] or status["uptime"] < before["uptime"]):
            self._polls.clear()
            self._tell("The daemon restarted")
        elif before:
            for news in self._news(models):
                self._tell(news)
        self.models = models
        self._polls.append((time.monotonic(), models))

    def rows(self) -> list[Fields]:
        return [self._row(model) for model in self.models.values()]

    def _tell(self, news: str) -> None:
        self.notices.append({"text": news, "time": time.time()})

    def _news(self, models: dict[str, ModelInfo]) -> Iterator[str]:
        for name, old in self.models.items():
            new = models.get(name)
            if new is None or (new.state == "stored" and old.state != "stored"):
                yield f"{name} was unloaded"
            elif new.checksum != old.checksum:
                yield f"{name} was swapped for another model"
            elif new.loaded_at != old.loaded_at:
                yield f"{name} was loaded again"
            elif new.restarts > old.restarts:
                yield f"{name} lost its worker: {new.last_error}"

    def _row(self, model: ModelInfo) -> Fields:
        # Counts start again when a name is unloaded and loaded.
        then, old = next(
            (at, polled[model.name])
            for at, polled in self._polls
            if model.name in polled and polled[model.name].requests <= model.requests
        )
        elapsed = self._polls[-1][0] - then
        answered = model.requests - model.failures
        recent = answered - (old.requests - old.failures)
        if recent > 0:
            latency = duration_text((model.request_seconds - old.request_seconds) / recent)
        else:
            latency = duration_text(model.request_seconds / answered) if answered else "-"
        return {
            "name": model.name,
            "state": model.state,
            "device": model.options.device,
            "size": bytes_text(model.size),
            "rate": f"{(model.requests - old.requests) / elapsed:,.1f}" if elapsed else "-",
            "latency": latency,
            "requests": model.requests,
            "failures": model.failures,
            "overflows": model.overflows,
        }
