"""What short HTTP connections, cut at every stage of a request, leave in the daemon."""

import time
from collections.abc import Iterator

from benchmarks.setting import Setting
from tests.daemon.harness import wait_until
from tests.daemon.support import write_model
from tests.http.http_daemon import HttpDaemon
from tests.http.short_connections import cut_connections, leftovers

CONNECTIONS = 100_000
REPORTS = 5


def short_connections(_: Setting) -> Iterator[str]:
    with HttpDaemon() as daemon, daemon.client() as client:
        client.load(write_model(daemon.folder, "double"))
        before = leftovers(daemon)
        yield f"before: {before}"
        started = time.perf_counter()
        for report in range(1, REPORTS + 1):
            cut_connections(daemon, "double", CONNECTIONS // REPORTS)
            wait_until(lambda: all(n <= before[name] for name, n in leftovers(daemon).items()))
            resident = leftovers(daemon, ["process_resident_memory_bytes"])
            yield (
                f"after {report * CONNECTIONS // REPORTS}: {leftovers(daemon)}, "
                f"{resident.popitem()[1] / 1e6:.1f} MB, {time.perf_counter() - started:.0f} s"
            )
        assert "level=error" not in daemon.log()
