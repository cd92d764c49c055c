"""Putting a mount's working parts together, and taking them apart in the opposite order."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import NamedTuple

from gpufs.backend import Backend
from gpufs.host.bands import BandBuffers
from gpufs.host.calls import HostCalls
from gpufs.host.completions import MEMORY_BYTES, Completions
from gpufs.host.composites import Composites
from gpufs.host.files.headers import Headers
from gpufs.host.files.open_files import OpenFiles
from gpufs.host.files.pins import Pins
from gpufs.host.files.reserves import Reserves
from gpufs.host.futures import Background
from gpufs.host.launches import Launches
from gpufs.host.link import Link, StartServer
from gpufs.host.memory import HostMemory, SharedMemory
from gpufs.host.recovery import Recovery
from gpufs.host.reset import reset_rings
from gpufs.host.settings import Settings
from gpufs.host.tables import Tables
from rpc_server.wire.placement import cpus_for_memory


class Parts(NamedTuple):
    settings: Settings
    backend: Backend
    link: Link
    composites: Composites
    tables: Tables
    launches: Launches
    completions: Completions
    recovery: Recovery
    background: Background
    calls: HostCalls
    pins: Pins
    headers: Headers
    reserves: Reserves
    open_files: OpenFiles
    close: Callable[[], None]  # With the GPU at rest.


def assemble(root: str, settings: Settings, backend: Backend, start_server: StartServer) -> Parts:
    settings = dataclasses.replace(settings, gpu_node=backend.numa_node())
    near_gpu = cpus_for_memory(settings.gpu_node)
    with contextlib.ExitStack() as undo:
        root_fd = settings.remote.write() if settings.remote else _open_root(root)
        undo.callback(os.close, root_fd)
        shared = undo.enter_context(contextlib.closing(SharedMemory(settings.geometry, near_gpu)))
        records = undo.enter_context(contextlib.closing(HostMemory(MEMORY_BYTES, near=near_gpu)))
        bands = undo.enter_context(contextlib.closing(BandBuffers(backend, shared, settings.geometry, near_gpu)))
        undo.callback(backend.close)
        link = undo.enter_context(contextlib.closing(Link(settings, shared, root_fd, start_server)))
        tables = Tables(backend, settings, shared)
        launches = Launches(backend)
        completions = Completions(tables, records, shared.names, launches)
        composites = Composites(link)
        recovery = Recovery(settings, link, tables, completions, launches, composites)
        reset_rings(tables, settings.first_ticket, 0)
        recovery.start_rings([], 0)
        background = undo.enter_context(contextlib.closing(Background()))
        calls = HostCalls(link, tables, launches, completions, recovery, background, bands)
        pins = undo.enter_context(contextlib.closing(Pins(calls)))
        close = undo.pop_all().close
    headers, reserves = Headers(calls), Reserves(calls, settings.cache_bytes)
    for_files = pins, headers, reserves, OpenFiles(calls, pins, headers, reserves)
    for_calls = tables, launches, completions, recovery, background, calls
    return Parts(settings, backend, link, composites, *for_calls, *for_files, close)


def _open_root(root: str) -> int:
    try:
        return os.open(root, os.O_PATH | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError) as error:
        advice = "mount a folder that exists, and open its files by their paths in it"
        raise OSError(error.errno, f"{error.strerror}; {advice}", root) from None
