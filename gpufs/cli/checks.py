"""What `gpufs doctor` checks.

A check returns what it found if all is well, and otherwise raises `Unmet` with the way to mend it. Checks run in the
order of `CHECKS`, and tell later ones what they learnt through the `Machine`. What would stop a mount is a failure;
what only costs speed or one feature, or leaves the simulator alone, is a warning.
"""

import contextlib
import errno
import importlib
import os
import re
import resource
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cuda import bindings
from cuda.bindings import driver, nvjitlink, nvrtc, nvvm
from numba import cuda, types

from gpufs import O_CREAT, O_RDONLY, O_WRONLY, gclose, gopen, gread, gwrite, mount
from gpufs.cli.numa import describe_nodes, describe_placement, find_obstacle
from gpufs.cli.sharing import find_hazards, is_mig
from gpufs.cuda.compiler import Capability, architecture, compile_cpp, compile_python, link
from gpufs.cuda.gpu import Gpu, checked, node_of_gpu
from gpufs.cuda.toolchain import Version, dotted, extra_for, find_misfit, unpack
from gpufs.device.warp.primitives import LANES
from gpufs.host.memory import SharedMemory
from gpufs.host.settings import Settings
from gpufs.units import format_size
from rpc_server.wire.caches import cache_root, make_root
from rpc_server.wire.topology import read_nodes

_DRIVER_REPORT = Path("/proc/driver/nvidia/version")
_SMALL_MOUNT = Settings(cache_bytes=1 << 20, page_bytes=4096, readonly=False, workers=2, timeout_s=30, max_open=64)
_PINNED_BYTES = _SMALL_MOUNT.geometry.pinned_bytes  # As for any writable mount with pages of up to 128 KiB.
_COMPILERS = "NVVM", "NVRTC", "nvJitLink"
_TRIP_SHAPE = 8, 5000  # A row for each warp. Neighbours share a page.
_CALLER = """extern "C" __device__ long long successor(long long);
             extern "C" __global__ void step(long long *word) { *word = successor(*word); }"""

_INSTALL_DRIVER = "Install NVIDIA's driver, 525 or later; start a container with `--gpus all`."
_MEND_DRIVER = "Run nvidia-smi. If it fails too, reboot or reinstall NVIDIA's driver; `dmesg | grep NVRM` says why."
_REINSTALL = 'Install "gpufs[cu12]" or "gpufs[cu13]", for the CUDA that nvidia-smi shows, in a fresh environment.'
_RAISE_LIMIT = "Run `ulimit -l unlimited`, or start the container with `--ulimit memlock=-1`."
_OTHER_FOLDER = "Name a folder that exists, has room and can be written: `gpufs doctor FOLDER`."
_TRY_AGAIN = "Mend any failure above, and see stderr. Then try another FOLDER, and an empty folder as GPUFS_CACHE_DIR."
_FIRST_MOUNT = "mounting a temporary folder; the first mount compiles, which may take a minute"


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


class Result(NamedTuple):
    status: Status
    detail: str
    fix: str | None = None


class Unmet(Exception):
    """Raised with the fields of a `Result` that is not OK."""


@dataclass
class Machine:
    scratch: Path  # A folder for the checks' files. They make it, and their caller removes it.
    wanted: int | str | None  # As `mount` takes `device`.
    driver_cuda: Version | None = None  # Set once the driver has started.
    gpu: int | None = None  # Set once it has given a context.
    gpu_name: str = ""
    capability: Capability = (9, 0)  # What to compile for.
    compilers: dict[str, Version] = field(default_factory=dict)  # Those that loaded.
    compiles: bool = False
    pins: bool | None = None

    @property
    def device(self) -> int | str:
        """The GPU's number if kernels can run there, or else the simulator."""
        return self.gpu if self.gpu is not None and self.compiles else "sim"

    @property
    def extra(self) -> str:
        return extra_for(self.driver_cuda)


class Check(NamedTuple):
    name: str
    run: Callable[[Machine], str]
    fix: str  # For a failure that it did not foresee, a crash or a hang.
    timeout_s: float = 60
    notice: str = ""  # Why it may be slow.


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


# The driver. It is asked directly, since Numba reports no GPU when it only lacks NVVM.


def _skip_for_simulator(machine: Machine) -> None:
    if machine.wanted == "sim":
        raise Unmet(Status.SKIPPED, "the simulator was asked for", "Leave out `--device sim`.")


def _no_gpu(machine: Machine, detail: str, fix: str) -> Unmet:
    if machine.wanted is None:
        return Unmet(Status.WARNING, f"{detail}, so kernels run on the simulator", fix)
    return Unmet(Status.FAILED, f"{detail}, and GPU {machine.wanted} was asked for", fix)


def check_driver(machine: Machine) -> str:
    _skip_for_simulator(machine)
    try:
        [status] = driver.cuInit(0)
    except RuntimeError:
        raise _no_gpu(machine, "there is no NVIDIA driver (libcuda.so.1)", _INSTALL_DRIVER) from None
    if status == driver.CUresult.CUDA_ERROR_STUB_LIBRARY:
        fix = f"Take CUDA's `stubs` folder out of LD_LIBRARY_PATH. {_INSTALL_DRIVER}"
        raise _no_gpu(machine, "libcuda is only the toolkit's stub", fix)
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        fix = "See that nvidia-smi lists one; start a container with `--gpus all`."
        if visible is not None:
            fix = f"CUDA_VISIBLE_DEVICES is {visible!r}: unset it, or name a GPU that nvidia-smi lists."
        raise _no_gpu(machine, "the driver sees no GPU", fix)
    if status:
        raise Unmet(Status.FAILED, f"the driver does not start: {status.name}", _MEND_DRIVER)
    version = unpack(checked(driver.cuDriverGetVersion()))
    if version < (12, 0):
        raise Unmet(Status.FAILED, f"the driver is for CUDA {dotted(version)}, and gpufs needs 12", _INSTALL_DRIVER)
    machine.driver_cuda = version
    with contextlib.suppress(OSError):
        if release := re.search(r"\s(\d+\.\d+[.\d]*)\s", _DRIVER_REPORT.read_text()):
            return f"{release[1]}, for CUDA {dotted(version)}"
    return f"for CUDA {dotted(version)}"


def check_gpu(machine: Machine) -> str:
    _skip_for_simulator(machine)
    if machine.driver_cuda is None:
        raise Unmet(Status.SKIPPED, "it needs the driver", "See `driver`.")
    number, count = int(machine.wanted or 0), checked(driver.cuDeviceGetCount())
    if number >= count:
        fix = "Give --device a lower number, or change CUDA_VISIBLE_DEVICES."
        raise _no_gpu(machine, f"CUDA counts {count} GPUs, from 0" if count != 1 else "CUDA sees only GPU 0", fix)
    name = checked(driver.cuDeviceGetName(256, number)).split(b"\0")[0].decode()
    attributes = driver.CUdevice_attribute
    major = checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, number))
    minor = checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, number))
    found = f"GPU {number} of {count}: {name}, compute capability {major}.{minor}"
    if major < 7:
        raise Unmet(Status.FAILED, f"{found}; gpufs needs 7.0", 'Use a newer GPU, or mount with device="sim".')
    if cuda.config.DISABLE_CUDA:
        raise _no_gpu(machine, f"{found}; Numba is told not to use it", "Unset NUMBA_DISABLE_CUDA.")
    if status := driver.cuDevicePrimaryCtxRetain(number)[0]:
        fix = "See in nvidia-smi whether another process has filled it or holds it exclusively"
        raise Unmet(Status.FAILED, f"{found}; it gives no context: {status.name}", f"{fix}, or try another --device.")
    machine.gpu, machine.gpu_name, machine.capability = number, name, (major, minor)
    return f"{found}, {format_size(checked(driver.cuDeviceTotalMem(number)))}"


def check_sharing(machine: Machine) -> str:
    _skip_for_simulator(machine)
    if machine.gpu is None:
        raise Unmet(Status.SKIPPED, "it needs a GPU", "See `gpu`.")
    mig = "an instance of MIG, so a mount's cache must fit its memory, and other instances share its PCIe link"
    notes = [f"this GPU is {mig}"] if is_mig(machine.gpu_name) else []
    if hazards := list(find_hazards(machine.gpu)):
        causes, fixes = zip(*hazards, strict=True)
        raise Unmet(Status.WARNING, "; ".join([*causes, *notes]), " ".join(fixes))
    return notes[0] if notes else "no display watchdog, WSL 2, MPS or MIG"


# The toolchain.


def _lacks(machine: Machine, status: Status, detail: str, fix: str) -> Unmet:
    """The outcome for a missing part of the toolchain, which is skipped where there is no GPU."""
    if machine.gpu is None:
        return Unmet(Status.SKIPPED, f"{detail}; the simulator does without", f"Only for a GPU. {fix}")
    return Unmet(status, detail, fix)


def check_compiler(name: str, machine: Machine) -> str:
    versions = {"NVVM": nvvm.version, "NVRTC": lambda: nvrtc.nvrtcVersion()[1:], "nvJitLink": nvjitlink.version}
    try:
        major, minor = versions[name]()
    except RuntimeError:
        raise _lacks(machine, Status.FAILED, f"{name} is not found", f"Install {machine.extra} with pip.") from None
    machine.compilers[name] = major, minor
    return f"{name} {major}.{minor}"


def _successor(value: int) -> int:
    return value + 1


def check_toolchain(machine: Machine) -> str:
    """Check that the compilers fit, and build a kernel together."""
    _skip_for_simulator(machine)  # Compiling starts the driver.
    if len(machine.compilers) < len(_COMPILERS):
        raise Unmet(Status.SKIPPED, "it needs all three compilers", "See `nvvm`, `nvrtc` and `nvjitlink`.")
    compiler, linker, target = machine.compilers["NVRTC"], machine.compilers["nvJitLink"], machine.capability
    afresh = f"Install {machine.extra} with pip in a fresh environment."
    if misfit := find_misfit(machine.driver_cuda, compiler, linker, target):
        raise _lacks(machine, Status.FAILED, *misfit)
    try:
        python = compile_python(_successor, "successor", types.int64(types.int64), target, inline=False)
        link([python, compile_cpp(_CALLER, target, "ltoir")], target, "cubin")  # As the device library is made.
    except Exception as error:
        raise _lacks(machine, Status.FAILED, f"a small kernel does not build: {describe(error)}", afresh) from None
    machine.compiles = True
    found = f"CUDA {dotted(compiler)} (cuda-bindings {bindings.__version__}) built a kernel for {architecture(target)}"
    return f"{found}, and suits a driver for CUDA {dotted(machine.driver_cuda)}" if machine.driver_cuda else found


def check_cupy(machine: Machine) -> str:
    loss = "a[ids] and CUDA C++ kernels need it"
    afresh = f"Install {machine.extra} with pip, in an environment with no other CuPy."
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"does not load ({describe(error)})"
        detail = f"CuPy {cause}" if machine.gpu is None else f"CuPy {cause}; {loss}"
        raise _lacks(machine, Status.WARNING, detail, afresh) from None
    if machine.gpu is None:
        return f"CuPy {cupy.__version__}"
    try:
        with cupy.cuda.Device(machine.gpu):
            cupy.arange(4).get()
        version = unpack(cupy.cuda.runtime.runtimeGetVersion())
    except Exception as error:
        detail = f"CuPy {cupy.__version__} cannot run a kernel ({describe(error)}); {loss}"
        raise Unmet(Status.WARNING, detail, afresh) from None
    return f"CuPy {cupy.__version__}, for CUDA {dotted(version)}, ran a kernel"


def check_compile_cache(machine: Machine) -> str:
    root = cache_root()
    try:
        make_root()
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        detail = f"cannot write in {root} ({error.strerror}), so every run compiles what is missing there"
        fix = "Set GPUFS_CACHE_DIR to a folder that you can write, unless this one is complete."
        raise Unmet(Status.WARNING, detail, fix) from None
    return f"{root} can be written"


# The host.


def _scratch(machine: Machine) -> Path:
    try:
        machine.scratch.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        detail = f"cannot write in {machine.scratch.parent}: {error.strerror}"
        raise Unmet(Status.FAILED, detail, _OTHER_FOLDER) from None
    return machine.scratch


def _usable_gpu(machine: Machine) -> int:
    _skip_for_simulator(machine)
    if isinstance(machine.device, str):
        raise Unmet(Status.SKIPPED, "it needs a GPU", "See `gpu`." if machine.gpu is None else "See `toolchain`.")
    return machine.device


def _try_to_pin(number: int, address: int, size_bytes: int, readonly: bool = False) -> str:
    """Pin host memory for a GPU, and unpin it. Return the error, or nothing."""
    with contextlib.closing(Gpu(number)) as gpu:
        try:
            gpu.share(address, size_bytes, readonly=readonly)
        except (MemoryError, OSError) as error:
            return str(error) or repr(error)
    return ""


def check_pinned_memory(machine: Machine) -> str:
    number = _usable_gpu(machine)
    with contextlib.closing(SharedMemory(_SMALL_MOUNT.geometry)) as shared:
        error = _try_to_pin(number, shared.address, _PINNED_BYTES)
    machine.pins = not error
    if error:
        detail = f"CUDA cannot pin a memfd of {format_size(_PINNED_BYTES)} ({error}), which every mount needs"
        raise Unmet(Status.FAILED, detail, f"Free some host memory. {_RAISE_LIMIT}")
    return f"CUDA pinned a memfd of {format_size(_PINNED_BYTES)}, as a mount does"


def check_pinned_files(machine: Machine) -> str:
    number = _usable_gpu(machine)
    path = _scratch(machine) / "pinned"
    path.write_bytes(bytes(1 << 20))
    mapping = np.memmap(path, mode="r")
    if error := _try_to_pin(number, mapping.ctypes.data, mapping.nbytes, readonly=True):
        detail = f"CUDA cannot pin a read-only mapping of a file ({error}), so pin=True makes a copy"
        fix = "Leave host memory for that copy, or use cache=False. Another file system or driver may allow it."
        raise Unmet(Status.WARNING, detail, fix)
    return "CUDA pinned a read-only mapping of a file, so pin=True makes no copy"


def check_lock_limit(machine: Machine) -> str:
    """Report `ulimit -l`. Most drivers pin past it, so a low one is blamed only when pinning failed."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return "`ulimit -l` is unlimited"
    found = f"`ulimit -l` is {format_size(limit)}"
    if machine.pins is False:
        raise Unmet(Status.WARNING, f"{found}, which may be why pinning failed", _RAISE_LIMIT)
    if limit >= _PINNED_BYTES:
        return found
    return f"{found}, which {'this driver does not apply' if machine.pins else 'the simulator does not need'}"


def check_io_uring(machine: Machine) -> str:
    from rpc_server.data import jobs, uring  # These load Numba's compiler for the CPU.
    from rpc_server.data.worker_state import Worker

    loss = "so reads from a cold disk use threads, which is slower"
    if os.environ.get("GPUFS_IO_URING") == "0":
        raise Unmet(Status.WARNING, f"GPUFS_IO_URING is 0, {loss}", "Unset GPUFS_IO_URING.")
    worker = np.zeros(Worker.BYTES // 8, np.int64)  # As much of one as a ring needs.
    worker[Worker.WAKE_FD // 8] = wake_fd = os.eventfd(0)
    try:
        with uring.opened(worker.ctypes.data, jobs.JOBS_A_WORKER, None):
            return "a ring was set up"
    except OSError as error:
        fix = "Use Linux 5.6 or later, outside any sandbox that lacks io_uring."
        if isinstance(error, PermissionError):
            fix = "Run `sysctl kernel.io_uring_disabled=0`; in a container, allow io_uring in its seccomp profile."
        elif error.errno == errno.ENOMEM:
            fix = _RAISE_LIMIT
        raise Unmet(Status.WARNING, f"no ring can be set up ({error.strerror or error}), {loss}", fix) from None
    finally:
        os.close(wake_fd)


def check_numa(machine: Machine) -> str:
    nodes = read_nodes()
    found = describe_nodes(nodes)
    if machine.gpu is None or len(nodes) < 2:
        return found
    if (gpu_node := node_of_gpu(machine.gpu)) in nodes:
        found = f"{found}; {describe_placement(gpu_node)}"
    if obstacle := find_obstacle(nodes, gpu_node):
        cause, fix = obstacle
        raise Unmet(Status.WARNING, f"{found}; {cause}", fix)
    return found


@cuda.jit
def copy_rows(fs: Any, rows: Any) -> None:
    warp = cuda.grid(1) // LANES
    source = gopen(fs, "source", O_RDONLY)
    copy = gopen(fs, "copy", O_WRONLY | O_CREAT)
    gread(fs, source, rows[warp], warp * rows.shape[1])
    gwrite(fs, copy, rows[warp], warp * rows.shape[1])
    gclose(fs, source)
    gclose(fs, copy)


def check_round_trip(machine: Machine) -> str:
    folder = _scratch(machine)
    where = "on the simulator" if machine.device == "sim" else f"on GPU {machine.device}"
    data = np.random.default_rng(0).integers(0, 256, _TRIP_SHAPE, np.uint8)
    rows = np.zeros_like(data)
    (folder / "source").write_bytes(data.tobytes())
    with mount(folder, cache_size=_SMALL_MOUNT.cache_bytes, workers=_SMALL_MOUNT.workers, device=machine.device) as fs:
        fs.launch(copy_rows, 2, len(rows) // 2 * LANES, fs, rows)
    for verb, moved in (("read", rows.tobytes()), ("wrote", (folder / "copy").read_bytes())):
        if moved != data.tobytes():
            fix = "Do not trust gpufs with data here. Try another folder, and report this with `gpufs doctor --json`."
            raise Unmet(Status.FAILED, f"a kernel {where} {verb} wrong bytes", fix)
    return f"a kernel {where} read and wrote {data.nbytes:,} bytes in {folder.parent}, and all were right"


CHECKS = (
    Check("driver", check_driver, _MEND_DRIVER),
    Check("gpu", check_gpu, _MEND_DRIVER),
    Check("sharing", check_sharing, _MEND_DRIVER),
    *(Check(name.lower(), partial(check_compiler, name), _REINSTALL) for name in _COMPILERS),
    Check("toolchain", check_toolchain, f"If `driver` failed, mend that first. {_REINSTALL}"),
    Check("cupy", check_cupy, _REINSTALL),
    Check("compile-cache", check_compile_cache, "Set GPUFS_CACHE_DIR to a folder on a local disk."),
    Check("pinned-memory", check_pinned_memory, _MEND_DRIVER),
    Check("pinned-files", check_pinned_files, f"{_OTHER_FOLDER} {_MEND_DRIVER}"),
    Check("lock-limit", check_lock_limit, _RAISE_LIMIT),
    Check("io-uring", check_io_uring, "Set GPUFS_IO_URING=0."),
    Check("numa", check_numa, _MEND_DRIVER),
    Check("round-trip", check_round_trip, _TRY_AGAIN, timeout_s=600, notice=_FIRST_MOUNT),
)
