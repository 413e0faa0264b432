"""Keeps one worker started, so that a load or a restart does not wait for Python's imports."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import trio

from gerund.errors import GerundError
from gerund_daemon.models.launch import Launched, is_mpi_group, launched

# The next spare's imports would slow the load that took this one.
_PAUSE_SECONDS = 2.0


class WorkerSupply:
    """Gives out new workers. It has no spare until `keep_spare` runs in a task."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        # With the stack that kills and reaps it.
        self._spare: tuple[Launched, AsyncExitStack] | None = None
        self._taken = trio.Event()
        # Held while a spare's process is made, so that a load does not make a second beside it.
        self._launching = trio.Lock()

    @asynccontextmanager
    async def worker(self, name: str, device: str) -> AsyncIterator[Launched]:
        """A worker for the model `name`. Leaving kills and reaps it."""
        async with AsyncExitStack() as stack:
            worker = None
            async with self._launching:
                if self._spare and not is_mpi_group(device):
                    worker, cleanup = self._spare
                    stack.push_async_exit(cleanup.pop_all())
                    self._spare = None
                    self._taken.set()
            if worker is None or worker.process.poll() is not None:
                worker = await stack.enter_async_context(launched(device, self._state_dir))
            worker.output.model = name
            yield worker

    async def keep_spare(self) -> None:
        while True:
            self._taken = trio.Event()
            # A load that cannot start a worker either will say why.
            with suppress(GerundError):
                async with AsyncExitStack() as cleanup:
                    async with self._launching:
                        worker = await cleanup.enter_async_context(launched("cpu", self._state_dir))
                        self._spare = worker, cleanup
                    try:
                        await self._taken.wait()
                    finally:
                        self._spare = None
            await trio.sleep(_PAUSE_SECONDS)
