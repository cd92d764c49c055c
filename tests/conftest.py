"""One suite for the simulator and the GPU: `mount` gives whichever this machine has."""

import contextlib
import dataclasses
import functools
import gc
import io
import os
import signal
import sys
from pathlib import Path

import pytest
import servers
import support
from compiling import CompileCheck, link
from support import ON_GPU, ThreadedServer, assert_at_rest, effort

import gpufs
from gpufs.api.devices import choose_device, find_server, replayable
from gpufs.cuda import compiler, library
from gpufs.cuda.target import H100, compiling_for
from gpufs.host.parts import assemble
from gpufs.host.settings import Settings
from rpc_server.control import stepped
from rpc_server.control.changes import ChangeLog
from rpc_server.control.session import Session
from rpc_server.data.precompile import compile_all
from rpc_server.stores.local import LocalStore

pytest_plugins = "remote_fixtures", "verify_fixtures", "volume_fixtures"

_FOLDERS_OF_KERNELS = "api", "bench", "cuda", "device", "examples", "host"
_FOLDERS_TO_RUN_FIRST = "formats", "integrity", "server", "sim"


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="add the long tests, soak and memcheck; hold faults to 2 s")
    parser.addoption("--sole-writer", action="store_true", help="make each test's servers one sole writer")


def pytest_configure(config):
    support.IN_FULL |= config.getoption("long")
    # Under CI pytest diffs the whole of both sides of a failed `==`. That takes minutes on a file's bytes, and the
    # tests that break a rule on purpose fail such comparisons. Hypothesis still takes an empty name for CI.
    os.environ.update({name: "" for name in ("CI", "BUILD_NUMBER") if name in os.environ})
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has its background jobs ignore it.
    os.environ["GPUFS_SIM_CHECK"] = "0"  # `_compile_what_is_simulated` does more, and only where it is worth the time.
    if not support.IN_FULL:
        quick_start = str(Path(support.__file__).with_name("quick_start"))
        sys.path.append(quick_start)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), quick_start]))


def _folder(item):
    return item.path.relative_to(Path(__file__).parent).parts[0]


def _needs_library(item):
    return _folder(item) in _FOLDERS_OF_KERNELS or "mount" in item.fixturenames


def pytest_collection_modifyitems(items):
    # One worker starts with tests that need no device library, while another compiles it.
    items.sort(key=lambda item: _needs_library(item) or _folder(item) not in _FOLDERS_TO_RUN_FIRST)
    for item in items:
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("long") and not support.IN_FULL:
            item.add_marker(pytest.mark.skip(reason="give --long"))
        if item.get_closest_marker("whole_files") and item.config.getoption("sole_writer"):
            item.add_marker(pytest.mark.skip(reason="not for a sole writer"))


@functools.cache
def _compile_library():
    with contextlib.suppress(Exception):
        library.file(compiler.RUNTIME, None if ON_GPU else H100)


@functools.cache
def _compile_server():
    with contextlib.suppress(Exception):
        compile_all()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Fill the compile cache before a test's timeout starts. A failure comes again in the test, which reports it."""
    if _needs_library(item):
        _compile_library()
    if _needs_library(item) or _folder(item) == "server":
        _compile_server()
    return (yield)


def pytest_collection_finish():
    # Numba's objects are many and the simulator's short-lived, so collections would take much of the time.
    if not ON_GPU:
        gc.freeze()
        gc.set_threshold(20_000, 10, 100)


def pytest_sessionfinish():
    if not support.IN_FULL:
        gc.freeze()  # Pytest ends with several whole collections, which take seconds.


@pytest.fixture
def share_log(monkeypatch):
    """Have the servers that run in this process from now on be one sole writer. It takes what `ChangeLog` does."""
    return lambda *size: monkeypatch.setattr(stepped, "Session", functools.partial(Session, log=ChangeLog(*size)))


@pytest.fixture
def serve(tmp_path, share_log, request):
    """Start a shared server, by default of `tmp_path` and at a new address. See `servers.start_shared`."""
    if sole_writer := request.config.getoption("sole_writer"):
        share_log()
    start = functools.partial(servers.start_shared, sole_writer=sole_writer)
    with contextlib.ExitStack() as stack:
        yield lambda root=tmp_path, **options: stack.enter_context(start(root, **options))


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
                    if ON_GPU:  # A collection in its thread could free GPU memory, and wait for the kernel it serves.
                        gc.disable()
                    return ThreadedServer(memory_fd, root_fd, geometry, store)

        mounts.append(gpufs.Mount(str(root), assemble(str(root), settings, backend, start_server)))
        return mounts[-1]

    yield make
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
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


@pytest.fixture
def sm_90():
    with compiling_for(H100):
        yield


@pytest.fixture
def compile_kernel(sm_90):
    """Compile and link a kernel for sample arguments, with "fs" for the mount. Returns its PTX, less what it calls."""
    return lambda kernel, *args: link(kernel, *args).get_lto_ptx()


@pytest.fixture
def cubin_of(sm_90):
    """The same, but it returns the machine code."""
    return lambda kernel, *args: bytes(link(kernel, *args).get_cubin().code)


@pytest.fixture(scope="session")
def check_compiles(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    folder.mkdir(exist_ok=True)
    return CompileCheck(folder)


def _only_drives_a_test(kernel):
    """Whether it is a test's own kernel, and not from the tests of how calls are typed. `--long` compiles those too."""
    source, tests = Path(kernel.py_func.__code__.co_filename), Path(__file__).parent
    return source.is_relative_to(tests) and source.parent not in (tests / "cuda", tests / "device/entry")


@pytest.fixture(autouse=True)
def _compile_what_is_simulated(monkeypatch, check_compiles):
    """Each kernel that a mount runs on the simulator must also compile for a GPU."""
    launch = gpufs.Mount.launch

    def compile_for_gpu(kernel, args):
        if not ON_GPU and (support.IN_FULL or not _only_drives_a_test(kernel)):
            with contextlib.redirect_stderr(io.StringIO()):  # The first one may say that it compiles the library.
                check_compiles(kernel, *args)

    def launch_and_compile(fs, kernel, grid, block, *args, **options):
        try:
            launch(fs, kernel, grid, block, *args, **options)
        except OSError:
            if kernel.__module__ == "__main__":  # The manual shows kernels whose calls fail.
                compile_for_gpu(kernel, args)
            raise
        compile_for_gpu(kernel, args)

    monkeypatch.setattr(gpufs.Mount, "launch", launch_and_compile)
