"""`AsyncClient`, with the two questions that only the page asks."""

from collections.abc import Sequence

import trio

from gerund.wire.outline import Outline
from gerund_client import AsyncClient


class DaemonClient(AsyncClient):
    async def outline(self, name: str) -> Outline:
        result = await self._run(self._endpoint.ask("outline", model=name))
        return await trio.to_thread.run_sync(Outline.unpack, result["outline"])

    async def spell(self, name: str, tokens: Sequence[int]) -> list[bytes]:
        result = await self._run(self._endpoint.ask("spell", model=name, tokens=list(tokens)))
        return list(result["texts"])
