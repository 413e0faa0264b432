"""Outputs that stay in the worker to be a later request's inputs, such as a key/value cache."""

import secrets

from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.wire.tensors import wire_size

# What an entry costs besides its tensors, so that empty ones count too.
_ENTRY_BYTES = 1024


class KeptValues:
    """Each set belongs to one client connection, and a token stands for it."""

    def __init__(self, limit: int) -> None:
        self.bytes = 0
        self._limit = limit
        self._sessions: dict[int, dict[str, dict[str, Array]]] = {}

    def get(self, session: int, token: str) -> dict[str, Array]:
        try:
            return self._sessions[session][token]
        except KeyError:
            raise GerundError(
                Code.NOT_FOUND,
                "the kept outputs are gone: they were used or released, the connection was "
                "replaced, or the model was reloaded or restarted; start the sequence again",
            ) from None

    def replace(self, session: int, used: str | None, values: dict[str, Array]) -> str | None:
        """Swap the set that a request used for the one it made, or fail and change nothing."""
        total = self.bytes + _size(values) - (_size(self.get(session, used)) if used else 0)
        if total > self._limit:
            raise GerundError(
                Code.RESOURCE_EXHAUSTED,
                f"kept outputs would take {total} bytes; max_kept_bytes is {self._limit}",
            )
        if used:
            self.release(session, used)
        if not values:
            return None
        token = secrets.token_hex(8)
        self._sessions.setdefault(session, {})[token] = values
        self.bytes = total
        return token

    def release(self, session: int, token: str | None) -> None:
        """One set, or with no token all of the session's."""
        sets = self._sessions.get(session, {})
        for key in list(sets) if token is None else [token]:
            self.bytes -= _size(sets.pop(key, {}))
        if not sets:
            self._sessions.pop(session, None)


def _size(values: dict[str, Array]) -> int:
    return sum(wire_size(array) + _ENTRY_BYTES for array in values.values())
