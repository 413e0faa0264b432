"""Stored watches, a file each; see docs/dump-protocol.md. Every method blocks on the disk."""

import json
from pathlib import Path

import structlog

from gerund.errors import GerundError
from gerund.wire.watches import Watch
from gerund_daemon.models.store import MALFORMED, disk_errors, sync, write_atomically

FORMAT = 1

log = structlog.get_logger()


class WatchFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read_all(self) -> list[Watch]:
        """What is damaged, or of another format, is skipped and left in place."""
        watches = []
        for path in sorted(self._folder.glob("*.json")):
            try:
                content = json.loads(path.read_bytes())
                if content["format"] != FORMAT:
                    raise ValueError(f"its format is {content['format']!r:.20}, not {FORMAT}")
                watches.append(Watch.from_wire(content | {"id": path.stem}))
            except (OSError, GerundError, *MALFORMED) as error:
                log.warning("watch_unreadable", path=path, reason=error)
        return watches

    def write(self, watch: Watch) -> None:
        text = json.dumps({"format": FORMAT} | watch.to_wire(), indent=1) + "\n"
        with disk_errors("store the watch"):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            write_atomically(self._folder / f"{watch.id}.json", text.encode())

    def remove(self, watch: Watch) -> None:
        with disk_errors("remove the watch"):
            (self._folder / f"{watch.id}.json").unlink(missing_ok=True)
            sync(self._folder)
