"""Tokens as text, from the tokenizer in the model's worker."""

from collections.abc import Sequence
from contextlib import suppress

import trio

from gerund.errors import GerundError
from gerund_client.ui.daemon_client import DaemonClient
from gerund_client.ui.history import Served

# The page waits for this, and the worker may be in a long run.
_PATIENCE_SECONDS = 2


class Speller:
    """Remembers the tokens of the model that was asked about last."""

    def __init__(self, client: DaemonClient) -> None:
        self._client = client
        self._model: Served | None = None
        self._texts: dict[int, bytes] = {}

    async def spell(self, model: Served, tokens: Sequence[int | None]) -> list[str]:
        """A token with no text is shown as its id."""
        if model != self._model:
            self._model, self._texts = model, {}
        if new := list({t for t in tokens if t is not None and t >= 0} - self._texts.keys()):
            with suppress(GerundError), trio.move_on_after(_PATIENCE_SECONDS):
                self._texts.update(zip(new, await self._client.spell(model.name, new), strict=True))
        return ["" if t is None else token_text(t, self._texts.get(t, b"")) for t in tokens]


def token_text(token: int, text: bytes) -> str:
    return text.decode(errors="backslashreplace") or f"#{token}"
