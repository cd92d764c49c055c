"""The limits that a container or a batch scheduler puts on this process."""

import contextlib
import os
import re
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cpus(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The CPUs that this process may run on, or fewer if a container's quota would throttle that many."""
    quotas = _read_up_the_tree("cpu.max", cgroups, membership)
    quotas.append(f"{_read(cgroups / 'cpu/cpu.cfs_quota_us')} {_read(cgroups / 'cpu/cpu.cfs_period_us')}")
    limits = [int(quota[1]) // int(quota[2]) for text in quotas if (quota := re.match(r"(\d+)\s+(\d+)", text))]
    return max(1, min([len(os.sched_getaffinity(0)), *limits]))


def memory_limit_bytes(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int | None:
    """The least limit on memory of this process's cgroup and its ancestors, or None if there is none."""
    limits = _read_up_the_tree("memory.max", cgroups, membership)
    return min((int(text) for text in limits if text.strip().isdigit()), default=None)


def _read_up_the_tree(name: str, cgroups: Path, membership: Path) -> list[str]:
    """The text of this file in the process's cgroup (version 2), and in each of its ancestors."""
    line = re.search(r"^0::/(.*)$", _read(membership), re.MULTILINE)
    group = Path(line[1] if line else "")
    return [_read(cgroups / folder / name) for folder in (group, *group.parents)]


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
