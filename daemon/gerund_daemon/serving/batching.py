"""Which waiting jobs run next."""

from collections.abc import Hashable, Iterator
from itertools import accumulate

from gerund.wire.models import ModelOptions
from gerund_daemon.serving.jobs import Job

# Enough texts to find others of nearly each one's length, and few enough to answer them soon.
_MOST_JOINED_TEXTS = 256


class JobQueue:
    """First come, first served; later jobs of the same shapes ride along with the oldest."""

    def __init__(self, options: ModelOptions) -> None:
        self._max_rows = options.max_batch
        self._delay = options.max_batch_delay
        # In order of arrival, each with its batch key and rows.
        self._jobs: dict[Job, tuple[Hashable, int]] = {}

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    def add(self, job: Job) -> None:
        joins = self._max_rows > 1 and not job.embeds
        key, rows = self._jobs[job] = job.batch_key() if joins else (None, 0)
        job.rows = 1 if key is None else rows

    def discard(self, job: Job) -> None:
        self._jobs.pop(job, None)

    def due(self) -> float:
        """When the oldest job stops waiting for company. It keeps half its time for the run."""
        oldest = next(iter(self._jobs))
        return oldest.arrived + min(self._delay, oldest.timeout / 2)

    def next_batch(self, now: float) -> list[Job]:
        """Nothing if the batch is neither full nor `due`. The jobs stay in the queue."""
        oldest, (key, rows) = next(iter(self._jobs.items()))
        if key is None:
            return self._embeddings() if oldest.embeds else [oldest]
        room = max(self._max_rows // rows, 1)
        batch = [job for job, (other, _) in self._jobs.items() if other == key][:room]
        return batch if len(batch) == room or now >= self.due() else []

    def _embeddings(self) -> list[Job]:
        """Texts of any length go together, and the worker sorts them into runs."""
        jobs = [job for job in self._jobs if job.embeds]
        totals = accumulate(job.fields["count"] for job in jobs)
        return jobs[: max(sum(total <= _MOST_JOINED_TEXTS for total in totals), 1)]
