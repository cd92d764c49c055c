"""The limits that a container or a batch scheduler puts on this process, by cgroups of version 1 or 2."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rpc_server.wire.topology import parse_list

_PROCESS = Path("/proc/self")
_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", re.MULTILINE)
_MEMBERSHIP = re.compile(r"^\d+:([^:]*):(.*)$", re.MULTILINE)
_VERSION_2 = ""  # Stands for the controllers of its one tree, as in /proc/self/cgroup.

# The files with the limit and the usage, and the prefix in memory.stat of counts that include descendants.
_MEMORY_FILES = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


class _Mount(NamedTuple):
    controllers: list[str]
    cgroup: Path  # The one that is mounted, which in a container is not the tree's root.
    folder: Path


def usable_cpus(process: Path = _PROCESS) -> int:
    """The CPUs that this process may run on, or fewer if a container's quota would throttle that many."""
    return max(1, min([len(os.sched_getaffinity(0)), *_cpu_quotas(process)]))


@functools.cache
def _cpu_quotas(process: Path) -> list[int]:
    """List the quotas in whole CPUs. They are read once, since every large read into a host array asks."""
    texts = (
        _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        for folder in _folders("cpu", process)
    )
    return [int(quota[1]) // int(quota[2]) for text in texts if (quota := re.match(r"(\d+)\s+(\d+)", text))]


def memory_room_bytes(process: Path = _PROCESS) -> int | None:
    """How much more memory fits within the limits of this process's cgroup and its ancestors; None if there are none.

    The page cache counts as room, since Linux drops it before it kills a process.
    """
    rooms = []
    for folder in _folders("memory", process):
        for limit_name, usage_name, prefix in _MEMORY_FILES:
            if (limit := _read(folder / limit_name).strip()).isdigit():
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)$", _read(folder / "memory.stat"), re.MULTILINE)
                held_bytes = int(_read(folder / usage_name) or 0) - sum(map(int, cached))
                rooms.append(max(0, int(limit) - max(0, held_bytes)))
    return min(rooms, default=None)


def allowed_memory_nodes(process: Path = _PROCESS) -> frozenset[int]:
    """Return the NUMA nodes whose memory this process's cpuset allows, or none if Linux does not say."""
    found = re.search(r"^Mems_allowed_list:\s+([\d,-]+)$", _read(process / "status"), re.MULTILINE)
    return parse_list(found[1] if found else "")


def _folders(controller: str, process: Path) -> Iterator[Path]:
    """Yield the folders of the process's cgroups that may have a controller's files, and of their visible ancestors."""
    mounts = _mounts(process)
    for names, path in _MEMBERSHIP.findall(_read(process / "cgroup")):
        for tree in {controller, _VERSION_2}.intersection(names.split(",")):
            for mount in mounts:
                if tree in mount.controllers and Path(path).is_relative_to(mount.cgroup):
                    below = Path(path).relative_to(mount.cgroup)
                    yield from (mount.folder / folder for folder in (below, *below.parents))
                elif tree in mount.controllers:
                    yield mount.folder  # Some container runtimes hide how it relates to the process's own.


def _mounts(process: Path) -> list[_Mount]:
    return [
        _Mount(options.split(",") if kind == "cgroup" else [_VERSION_2], _unescape(cgroup), _unescape(folder))
        for cgroup, folder, kind, options in _MOUNT.findall(_read(process / "mountinfo"))
    ]


def _unescape(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
