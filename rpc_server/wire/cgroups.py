"""The limits that a container or a batch scheduler puts on this process."""

import os
import re
from pathlib import Path


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The CPUs that this process may run on, or fewer if a container's quota would throttle that many."""
    own = re.search(r"^0::/(.*)$", _read(membership), re.MULTILINE)
    group = Path(own[1] if own else "")
    quotas = [_read(cgroups / folder / "cpu.max") for folder in (group, *group.parents)]
    quotas.append(f"{_read(cgroups / 'cpu/cpu.cfs_quota_us')} {_read(cgroups / 'cpu/cpu.cfs_period_us')}")
    limits = [int(quota[1]) // int(quota[2]) for text in quotas if (quota := re.match(r"(\d+)\s+(\d+)", text))]
    return max(1, min([len(os.sched_getaffinity(0)), *limits]))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
