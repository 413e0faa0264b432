"""Turns a sequence's tokens into text that can be shown: whole characters, and no stop string."""

from collections.abc import Callable, Sequence

from gerund.wire.codec import Fields

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# A token's text can depend on those before it, as a word's leading space does.
_TOKENS_OF_CONTEXT = 4


class _Speller:
    """Decodes only the latest few tokens, and gives each character once it is whole."""

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(before[-4 * _TOKENS_OF_CONTEXT :])
        # How many characters of the window's text have been given out, or are the prompt's.
        self._given = 0
        self._shorten()

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_BROKEN)
        new = whole[self._given :]
        if new and whole == text:
            self._shorten()
        else:
            self._given += len(new)
        return new

    def rest(self) -> str:
        """U+FFFD for bytes that never became a character."""
        return self._decode(self._window)[self._given :]

    def _shorten(self) -> None:
        """Keep only the latest tokens, from one that begins a character."""
        for count in range(_TOKENS_OF_CONTEXT, len(self._window) + 1):
            if not self._decode(self._window[-count:]).startswith(_BROKEN):
                del self._window[:-count]
                break
        self._given = len(self._decode(self._window).rstrip(_BROKEN))


class Transcript:
    """Holds back text that may begin a stop string, and the tokens that spell only that."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], before: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._speller, self._stops = _Speller(decode, before), stops
        self._held = ""
        # Each with its log-probabilities, and where in the held text it starts.
        self._held_tokens: list[tuple[int, Fields | None, int]] = []
        self.has_stopped = False
        # What has been released.
        self.texts: list[str] = []
        self.tokens: list[int] = []
        self.scores: list[Fields] = []

    def add(self, token: int, score: Fields | None) -> None:
        self._held_tokens.append((token, score, len(self._held)))
        self._held += self._speller.add(token)
        if not self._stop_if_found():
            self._release(self._start_of_possible_stop(), all_tokens=False)

    def end(self) -> None:
        if not self.has_stopped:
            self._held += self._speller.rest()
            if not self._stop_if_found():
                self._release(len(self._held), all_tokens=True)

    def _stop_if_found(self) -> bool:
        if starts := [start for stop in self._stops if (start := self._held.find(stop)) >= 0]:
            self._release(min(starts), all_tokens=False)
            self.has_stopped = True
        return self.has_stopped

    def _start_of_possible_stop(self) -> int:
        held = self._held
        for start in range(len(held) if self._stops else 0):
            if any(stop.startswith(held[start:]) for stop in self._stops):
                return start
        return len(held)

    def _release(self, length: int, *, all_tokens: bool) -> None:
        # A token with no text yet may be the first byte of a stop string.
        all_tokens = all_tokens or not self._stops
        self.texts.append(self._held[:length])
        self._held, waiting, self._held_tokens = self._held[length:], self._held_tokens, []
        for token, score, start in waiting:
            if all_tokens or start < length:
                self.tokens.append(token)
                self.scores += [score] if score else []
            else:
                self._held_tokens.append((token, score, start - length))
