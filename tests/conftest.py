"""One suite for the simulator and the GPU: `mount` gives whichever this machine has."""

import contextlib
import dataclasses
import types

import numpy as np
import pytest
from numba import cuda
from numba.cuda import codegen, dispatcher
from support import ON_GPU, assert_at_rest

import gpufs
from gpufs._devices import choose_device, replayable
from gpufs._engine import Engine
from gpufs._settings import Settings
from gpufs.device.linkage import FS_TYPE
from rpc_server.client import SteppedServer
from rpc_server.stores.local import LocalStore


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


class ThreadedServer(SteppedServer):
    """The real workers, but in this process, where a test can give them a store that misbehaves."""

    def call(self, method, *arguments, timeout_s):
        return getattr(self._control, method)(*arguments)

    def stop(self, timeout_s):
        assert self._session.halt(timeout_s)
        super().stop(timeout_s)


@pytest.fixture
def mount(tmp_path):
    """Mount `tmp_path`, with any field of `Settings`. At the end, nothing may have leaked.

    The server runs in this process, which is quick, unless `process` is set. `store` makes its store. With a `seed`,
    the simulator steps it, even where there is a GPU.
    """
    mounts = []

    def make(*, store=LocalStore, process=False, seed=None, resident_blocks=4, root=tmp_path, **changes):
        settings = Settings(
            cache_bytes=1 << 20, page_bytes=4096, readonly=False, workers=2, timeout_s=20, max_open=16384
        )
        if seed is not None:
            backend, start_server = replayable(seed, store, resident_blocks=resident_blocks)
        else:
            backend, start_server = choose_device(None if ON_GPU else "sim")
            if not process:

                def start_server(memory_fd, root_fd, geometry):
                    return ThreadedServer(memory_fd, root_fd, geometry, store)

        engine = Engine(str(root), dataclasses.replace(settings, **changes), backend, start_server)
        mounts.append(gpufs.Mount(str(root), engine))
        return mounts[-1]

    yield make
    with contextlib.ExitStack() as stack:
        for fs in mounts:
            stack.enter_context(fs)
        for fs in mounts:
            if not fs.closed:
                assert_at_rest(fs)


@pytest.fixture
def fs(mount):
    return mount()


@pytest.fixture
def sm_90(monkeypatch):
    """Let Numba compile and link for an H100, whether or not there is one."""
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: types.SimpleNamespace(compute_capability=(9, 0)))
    monkeypatch.setattr(codegen.CUDACodeLibrary, "_ensure_cc", lambda self, cc: (9, 0, "a"))


@pytest.fixture
def compile_kernel(sm_90):
    """Compile and link a kernel for sample arguments, with "fs" for the mount. Returns its PTX, inlined calls and all."""

    def numba_type(value):
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return cuda.typing.typeof.typeof(value.copy()).copy(readonly=True)
        return FS_TYPE if isinstance(value, str) else cuda.typing.typeof.typeof(value)

    def run(kernel, *args):
        library = dispatcher._Kernel(kernel.py_func, tuple(map(numba_type, args)), **kernel.targetoptions).library
        library.get_cubin()
        return library.get_lto_ptx()

    return run
