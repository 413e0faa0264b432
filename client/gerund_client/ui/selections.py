"""What to subscribe to for what is on the screen."""

import glob
from collections.abc import Iterable, Iterator

from gerund.wire.selection import LONGEST_PATTERN, Selection
from gerund_client.ui.colouring import BY_STATISTICS
from gerund_client.ui.levels import Level
from gerund_client.ui.tensor_panel import TOKEN_IDS

BINS = 48
# Steps a second. An eye follows no more, and each costs a busy model time.
LIVE_RATE = 2
# As good as none, for a page that waits for its own request alone.
PAUSED_RATE = 1e-6
# Past this many characters of names, a level gets every stored tensor.
_MOST_NAMED = 100_000
_MOST_PATTERNS = 2000
_QUEUE_BYTES = 32 << 20


def selections(
    level: Level, colour: str, tensor: str | None, rate: float, own_requests: str
) -> Iterator[Selection]:
    def selection(names: Iterable[str] = (), **more: str | int) -> Selection:
        patterns = [glob.escape(name) for name in dict.fromkeys(names)]
        fields = {"rate": rate, "exempt": own_requests, "queue_bytes": _QUEUE_BYTES, **more}
        return Selection.from_wire(fields | {"tensors": patterns})

    if colour == "time":
        yield selection(profile=True)
    elif colour in BY_STATISTICS:
        tensors = (t for child in level.children.values() for t in level.tensors_of(child))
        names = [
            t.name for t in tensors if "float" in t.dtype and len(t.name) < LONGEST_PATTERN / 3
        ]
        if len(names) > _MOST_PATTERNS or sum(map(len, names)) > _MOST_NAMED:
            yield selection()
        elif names:
            yield selection(names)
    if tensor and len(tensor) < LONGEST_PATTERN / 3:
        ids = (t.name for t in level.atlas.tensors if t.name == TOKEN_IDS and t.kind == "stored")
        yield selection([tensor, *ids], data="tensor", histogram=BINS)
