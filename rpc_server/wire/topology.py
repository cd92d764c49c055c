"""The machine's NUMA nodes, and the node of each GPU, as sysfs shows them.

A container may hide any of these files, so nothing here raises: what cannot be read is unknown.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

NO_NODE = -1  # Linux's own number for a device whose node the firmware does not name.

_SYSFS = Path("/sys")
_PCI_ADDRESS = re.compile(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


class Node(NamedTuple):
    cpus: frozenset[int]
    memory_bytes: int
    distances: dict[int, int]  # To each node, by its number.


def read_nodes() -> dict[int, Node]:
    """Return the nodes by their numbers, which may have gaps, or none unless all of them can be read."""
    folder = _SYSFS / "devices/system/node"
    try:
        numbers = sorted(parse_list((folder / "online").read_text()))
        return {number: _read_node(folder / f"node{number}", numbers) for number in numbers}
    except (OSError, ValueError):
        return {}


def _read_node(folder: Path, numbers: list[int]) -> Node:
    total = re.search(r"MemTotal:\s+(\d+) kB", (folder / "meminfo").read_text())
    distances = dict(zip(numbers, map(int, (folder / "distance").read_text().split()), strict=True))
    return Node(parse_list((folder / "cpulist").read_text()), int(total[1]) << 10 if total else 0, distances)


def node_of_device(pci_address: str) -> int:
    """Return the node of a PCI device, or `NO_NODE`. The address may be in capitals, and its domain of any width."""
    if not (parts := _PCI_ADDRESS.match(pci_address.lower())):
        return NO_NODE
    return _read_device_node(_SYSFS / f"bus/pci/devices/{int(parts[1], 16):04x}:{parts[2]}")


def nodes_of_gpus() -> list[int]:
    """List the node of each GPU that NVIDIA's driver has, even one that is hidden from this process."""
    try:
        return [_read_device_node(device) for device in (_SYSFS / "bus/pci/drivers/nvidia").glob("*:*")]
    except OSError:
        return []


def _read_device_node(device: Path) -> int:
    try:
        return int((device / "numa_node").read_text())
    except (OSError, ValueError):
        return NO_NODE


def count_cores(cpus: Iterable[int]) -> int:
    """Count the cores that these CPUs lie on. The hardware threads of a core are CPUs to Linux."""
    return len({_siblings(cpu) for cpu in cpus})


def _siblings(cpu: int) -> frozenset[int]:
    try:
        return parse_list((_SYSFS / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text())
    except (OSError, ValueError):
        return frozenset([cpu])


def parse_list(text: str) -> frozenset[int]:
    """Return the numbers of a list in Linux's form, such as "0-3,8". Raises ValueError."""
    spans = (span.partition("-") for span in text.strip().split(",") if span)
    return frozenset(number for first, _, last in spans for number in range(int(first), int(last or first) + 1))


def format_list(numbers: frozenset[int]) -> str:
    """Write numbers as a list in Linux's form."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return ",".join(
        f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True)
    )
