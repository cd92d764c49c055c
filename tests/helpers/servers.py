"""Real server processes that start in milliseconds, as forks of one that has loaded the workers. It loads no CUDA."""

import contextlib
import ctypes
import functools
import itertools
import multiprocessing
import multiprocessing.forkserver
import os
import resource
import secrets
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from stores import watched_store

from rpc_server.control import private, shared
from rpc_server.data.precompile import compile_all
from rpc_server.stores.beneath import BeneathStore
from rpc_server.stores.local import LocalStore
from rpc_server.wire.client import PrivateServer, _Link, inquire

_HERE, _RENAME_EXCHANGE = -100, 2

if os.environ.get("SERVERS_FORK_FROM_HERE"):
    compile_all()


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "pytest"])
    changes = {"PYTHONPATH": os.pathsep.join(sys.path), "SERVERS_FORK_FROM_HERE": "1", "OPENBLAS_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, changes):
        multiprocessing.forkserver.ensure_running()
    return context


def fork(target, *arguments):
    process = _context().Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


# A server is given its store as one of these functions, which takes the class that it would have used.


def sound(base):
    return base


def doomed(steps, base):
    """A store that kills its process after so many steps. An operation has one on each side of its work."""
    left = iter(range(steps))

    def step(name):
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    return watched_store(step, step, base)


def held_up(operation, flag, base, only_in=b""):
    """A store whose operation waits while the file `flag` exists, and says so by growing it. `only_in` is a folder."""

    def wait(name):
        while name == operation and flag.exists():
            with contextlib.suppress(FileNotFoundError):
                os.truncate(flag, 1)
            time.sleep(0.01)

    def make(*arguments):
        return (watched_store(wait, base=base) if base(*arguments)._prefix == only_in else base)(*arguments)

    return make


def unconfined(base):
    """A store that checks a path and then uses it, as a server without `openat2` would have to."""

    class Store(base):
        def _open(self, path, flags):
            whole = os.path.join(self._root.path(), self._prefix + path)
            if not (os.path.realpath(whole) + b"/").startswith(self._root.path() + b"/"):
                raise PermissionError
            return os.open(whole, flags, 0o666)

    return Store


def swap_for_ever(first, second):
    rename = ctypes.CDLL(None).renameat2
    while rename(_HERE, os.fsencode(first), _HERE, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        pass


def _serve_one(connection, store, environment):
    os.environ.clear()
    os.environ.update(environment)
    private.serve(connection, store(LocalStore))


class _Child:
    """As much of a `Popen` as `PrivateServer` uses."""

    def __init__(self, process):
        self.kill, self.wait = process.kill, process.join


class ForkedServer(PrivateServer):
    def __init__(self, store, memory_fd, root_fd, geometry):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            _Link.__init__(self, ours, memory_fd, root_fd, geometry)
            process = fork(_serve_one, theirs, store, dict(os.environ))
        self._process, self.pid = _Child(process), process.pid


def fork_private(memory_fd, root_fd, geometry):
    """Start a `PrivateServer` of a folder by a fork. It is no child of this process."""
    return ForkedServer(sound, memory_fd, root_fd, geometry)


def _serve_many(root, address, store, readonly, limits, drain_s, most_fds, sole_writer, log_path):
    for fd in (1, 2):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), fd)
    if most_fds:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_fds, most_fds))
    shared.Server = functools.partial(shared.Server, make_store=store(BeneathStore))
    shared.run(os.open(root, os.O_PATH), address, readonly, limits, drain_s, sole_writer)
    os._exit(0)


class Shared(NamedTuple):
    address: str
    process: multiprocessing.Process

    @property
    def pid(self):
        return self.process.pid

    def stat(self):
        return inquire(self.address, "stat", 20)

    def kill(self):
        self.process.kill()
        self.process.join()


def new_address():
    return f"@gpufs-test-{secrets.token_hex(8)}"


@contextlib.contextmanager
def start_shared(
    root,
    address=None,
    store=sound,
    readonly=False,
    max_clients=8,
    max_open=100,
    drain_s=10,
    fds=None,
    sole_writer=False,
):
    address = address or new_address()
    limits = shared.Limits(max_clients, max_open)
    with tempfile.NamedTemporaryFile() as log:
        process = fork(_serve_many, root, address, store, readonly, limits, drain_s, fds, sole_writer, log.name)
        try:
            while process.is_alive() and address not in Path(log.name).read_text():
                time.sleep(0.002)
            yield Shared(address, process)
        finally:
            process.kill()
            process.join()
        assert "Traceback" not in (text := Path(log.name).read_text()), text


def descriptors(pid):
    """What each of a process's descriptors stands for."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.append(os.readlink(link))
    return found


def holdings(pid):
    """The numbers of a process's descriptors, its threads, and its mappings of shared memory."""
    threads = len(os.listdir(f"/proc/{pid}/task"))
    return len(descriptors(pid)), threads, Path(f"/proc/{pid}/maps").read_text().count("memfd:gpufs")


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


@contextlib.contextmanager
def with_free_descriptors(pid, count):
    """Lower a process's limit so that it can open just so many more."""
    taken = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    free = (fd for fd in itertools.count() if fd not in taken or not os.path.lexists(f"/proc/{pid}/fd/{fd}"))
    usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (next(itertools.islice(free, count, None)), usual[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
