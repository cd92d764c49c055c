"""Choosing what runs a mount's kernels, and the server that goes with it."""

import dataclasses
import errno
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from gpufs.api.closing import Lifetime
from gpufs.api.paths import PathName
from gpufs.backend import Backend
from gpufs.cuda.gpu import Gpu
from gpufs.device.layout import Fs
from gpufs.host.errors import warn_user
from gpufs.host.launches import USERS
from gpufs.host.link import StartServer
from gpufs.host.parts import Parts
from gpufs.host.settings import Settings
from gpufs.sim import Simulator
from gpufs.threads import beyond_handlers
from rpc_server.wire import addresses
from rpc_server.wire.client import PrivateServer, Server, SharedServer, inquire
from rpc_server.wire.protocol import Geometry


def replayable(
    seed: int, make_store: Callable[[int], Any] | None = None, resident_blocks: int = 4
) -> tuple[Simulator, StartServer]:
    """Make a simulator that steps its own server, so that the seed decides the order of everything."""
    from rpc_server.control.stepped import SteppedServer  # It loads the server's compiled workers.

    simulator = Simulator(seed, resident_blocks)

    def start_server(memory_fd: int, root_fd: int, geometry: Geometry) -> Server:
        server = SteppedServer(memory_fd, root_fd, geometry, make_store, beyond_handlers)
        simulator.actor = server.step
        return server

    return simulator, start_server


@functools.cache
def _warn_of_simulator() -> None:
    warn_user(
        "gpufs found no GPU, so kernels run on its simulator, which is far slower; `gpufs doctor` says why, and "
        'device="sim" asks for it quietly'
    )


def plain_device(device: Any) -> Any:
    """Spell a device in one way, which needs no PyTorch: "cuda:1" is 1. What names no device is returned as it is."""
    if isinstance(device, getattr(sys.modules.get("torch"), "device", ())):
        device = str(device)
    if isinstance(device, str) and (numbered := re.fullmatch(r"cuda:([0-9]+)", device)):
        return int(numbered[1])
    return int(device) if isinstance(device, np.integer) else device


def choose_device(device: Any, can_replay: bool = True) -> tuple[Backend, StartServer]:
    device = plain_device(device)
    if device is None and not cuda.is_available():
        _warn_of_simulator()
        device = "sim"
    if device is None or device == "cuda":
        return Gpu(None if cuda.is_available() else 0), PrivateServer  # With no GPU, it says that there is none.
    if isinstance(device, int) and not isinstance(device, bool):
        return Gpu(device), PrivateServer
    if device != "sim":
        kinds = 'a GPU\'s number, "cuda", "cuda:0", such a torch.device, None, or "sim" to run on the CPU'
        raise ValueError(f"device must be {kinds}, not {device!r}")
    seed = os.environ.get("GPUFS_SIM_SEED")
    if not (seed and can_replay):  # No seed can replay what another process does.
        return Simulator(), PrivateServer
    if not seed.isdecimal():
        raise ValueError(f"GPUFS_SIM_SEED must be a whole number, not {seed!r}")
    return replayable(int(seed))


def fields_for_gpu(parts: Parts, argument: object, lifetime: Lifetime, may_be_kept: bool = False) -> Fs:
    """The mount's fields, for a kernel that is launched on the current GPU with this argument.

    If they `may_be_kept`, as in a C++ variable, later kernels can use the mount with no such argument.
    """
    if may_be_kept or not parts.launches.under_way.has_this_thread():
        parts.launches.unseen.add(USERS)
    lifetime.check()
    if not (isinstance(parts.backend, Gpu) and parts.backend.is_current()):
        raise ValueError(f"{argument!r} is not on the current GPU; run the kernel with its own fs.launch(kernel, ...)")
    return parts.tables.fs


def find_server(server: PathName, root: str, settings: Settings) -> tuple[str, Settings, StartServer]:
    """Ask a shared server what it serves. Return the root and the settings that a mount of it has."""
    address = addresses.parse(server)
    offer = inquire(address, "describe", settings.timeout_s)
    served = os.fsdecode(offer["root"])
    if root != "." and not os.path.exists(root):
        message = f"a mount's root is a path of this process, to a folder inside the server's root, {served}"
        raise FileNotFoundError(errno.ENOENT, message, root)
    return (
        served if root == "." else root,
        dataclasses.replace(settings, server=address, readonly=settings.readonly or offer["readonly"]),
        functools.partial(SharedServer, address, settings.timeout_s),
    )
