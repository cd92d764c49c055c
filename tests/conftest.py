"""One suite for the simulator and the GPU: `mount` gives whichever this machine has."""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import io
import os
import types

import numpy as np
import pytest
import servers
import support
from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv import driver
from numba.cuda.typing.typeof import typeof
from support import ON_GPU, ThreadedServer, assert_at_rest, effort

import gpufs
from gpufs.api.devices import choose_device, find_server, replayable
from gpufs.device.warp.linkage import FS_TYPE
from gpufs.host.parts import assemble
from gpufs.host.settings import Settings
from rpc_server.stores.local import LocalStore

pytest_plugins = "remote_fixtures", "verify_fixtures", "volume_fixtures"

_SHARED_KERNELS = "exerciser", "kernels", "lanes", "script"  # Modules in which a name stands for one kernel.


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run all seeds, the soak and memcheck; hold faults to 2 s")


def pytest_configure(config):
    support.IN_FULL |= config.getoption("long")
    # Under CI pytest diffs the whole of both sides of a failed `==`. That takes minutes on a file's bytes, and the
    # tests that break a rule on purpose fail such comparisons. Hypothesis still takes an empty name for CI.
    os.environ.update({name: "" for name in ("CI", "BUILD_NUMBER") if name in os.environ})


def pytest_collection_modifyitems(items):
    # These need no device library, so one worker runs them while another compiles it.
    items.sort(key=lambda item: item.path.parent.name not in ("integrity", "server", "sim", "volumes"))
    for item in items:
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    # Numba's objects are many and the simulator's short-lived, so collections would take much of the time.
    if not ON_GPU:  # There, a late one in a server's thread may free GPU memory, and so wait for the kernel it serves.
        gc.freeze()
        gc.set_threshold(20_000)


@pytest.fixture
def serve(tmp_path):
    """Start a shared server, by default of `tmp_path` and at a new address. See `servers.start_shared`."""
    with contextlib.ExitStack() as stack:
        yield lambda root=tmp_path, **options: stack.enter_context(servers.start_shared(root, **options))


@pytest.fixture
def mount(tmp_path, serve):  # Shared servers are to outlast their mounts.
    """Mount `tmp_path`, with any field of `Settings`. At the end, nothing may have leaked.

    The server runs in this process, which is quick, unless `process` is set or a shared `server`'s address is given.
    In a quick run that process is a fork, but `process` may also be what starts one. `store` makes its store. With a
    `seed`, the simulator steps it, even where there is a GPU.
    """
    mounts = []

    def make(*, store=LocalStore, process=False, seed=None, resident_blocks=4, root=tmp_path, server=None, **changes):
        settings = Settings(
            cache_bytes=1 << 20, page_bytes=4096, readonly=False, workers=2, timeout_s=20, max_open=16384
        )
        settings = dataclasses.replace(settings, **changes)
        if seed is not None:
            backend, start_server = replayable(seed, store, resident_blocks=resident_blocks)
        else:
            backend, start_server = choose_device(None if ON_GPU else "sim")
            if server:
                root, settings, start_server = find_server(server, str(root), settings)
            elif callable(process):
                start_server = process
            elif process:
                start_server = effort(servers.fork_private, start_server)
            else:

                def start_server(memory_fd, root_fd, geometry):
                    return ThreadedServer(memory_fd, root_fd, geometry, store)

        mounts.append(gpufs.Mount(str(root), assemble(str(root), settings, backend, start_server)))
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
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@contextlib.contextmanager
def for_sm_90():
    """Let Numba compile and link for an H100, whether or not there is one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatcher, "get_current_device", lambda: types.SimpleNamespace(compute_capability=(9, 0)))
        patch.setattr(codegen.CUDACodeLibrary, "_ensure_cc", lambda self, cc: (9, 0, "a"))
        yield


@pytest.fixture
def sm_90():
    with for_sm_90():
        yield


def _numba_type(value):
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        return typeof(value.copy()).copy(readonly=True)
    return FS_TYPE if isinstance(value, str) else typeof(value)


@functools.cache
def _link(kernel, argument_types, **linker_options):
    options = {name: value for name, value in kernel.targetoptions.items() if name != "link"}
    with for_sm_90(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "LinkerOptions", functools.partial(driver.LinkerOptions, **linker_options))
        library = dispatcher._Kernel(kernel.py_func, argument_types, **options).library
        library.get_cubin()
    return library


@pytest.fixture
def compile_kernel(sm_90):
    """Compile and link a kernel for sample arguments, with "fs" for the mount. Returns its PTX, less what it calls."""
    return lambda kernel, *args: _link(kernel, tuple(map(_numba_type, args))).get_lto_ptx()


@pytest.fixture
def cubin_of(sm_90):
    """The same, but it returns the machine code."""
    return lambda kernel, *args: bytes(_link(kernel, tuple(map(_numba_type, args))).get_cubin().code)


@pytest.fixture(scope="session")
def linked_by_any_worker(tmp_path_factory):
    """A folder of marks, for this run alone."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "linked"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def _compile_what_is_simulated(monkeypatch, linked_by_any_worker):
    """The simulator infers no types, so each kernel that a mount runs on it must also compile for a GPU."""
    launch = gpufs.Mount.launch

    def launch_and_compile(fs, kernel, grid, block, *args, **options):
        launch(fs, kernel, grid, block, *args, **options)
        if not ON_GPU:
            argument_types = tuple(map(_numba_type, args))
            name = f"{kernel.py_func.__module__} {kernel.py_func.__name__} {argument_types}"
            mark = linked_by_any_worker / hashlib.sha256(name.encode()).hexdigest()
            if not (kernel.py_func.__module__ in _SHARED_KERNELS and mark.exists()):
                with contextlib.redirect_stderr(io.StringIO()):  # The first one says that it compiles the library.
                    _link(kernel, argument_types, optimization_level=0)  # It never runs, and links twice as fast.
                mark.touch()

    monkeypatch.setattr(gpufs.Mount, "launch", launch_and_compile)
