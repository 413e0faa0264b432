"""How many CPUs this process may really use."""

import math
import os
from pathlib import Path, PurePosixPath


def usable_cpus(root: Path = Path("/")) -> int:
    """Its affinity, cut to its cgroup quota. More threads than that would be throttled."""
    quota = cgroup_quota(root)
    allowed = len(os.sched_getaffinity(0))
    return allowed if quota >= allowed else max(1, round(quota))


def cgroup_quota(root: Path) -> float:
    """The tightest CPU limit on our cgroups and their ancestors, in CPUs; inf if there is none."""
    quota = math.inf
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # In a container the mount starts at its own group, which the walk upwards ends on.
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            fields = " ".join(_read(folder / file) for file in files).split()
            # No limit is "max" in version 2 and -1 in version 1.
            if len(fields) == 2 and all(map(str.isdigit, fields)):
                quota = min(quota, int(fields[0]) / int(fields[1]))
    return quota


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
