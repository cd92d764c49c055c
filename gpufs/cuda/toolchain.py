"""Whether CUDA's compiler libraries suit each other, the driver and a GPU. A mount and `gpufs doctor` both ask."""

from typing import NamedTuple

from cuda.bindings import driver, nvjitlink, nvrtc, nvvm

from gpufs.cuda.compiler import Capability, architecture

Version = tuple[int, int]

_OLDEST = 12, 3  # Its PTX is the first with `ld.b128`, which the device library uses.


class Misfit(NamedTuple):
    cause: str
    fix: str


def dotted(version: Version) -> str:
    return "{}.{}".format(*version)


def unpack(cuda_version: int) -> Version:
    return cuda_version // 1000, cuda_version % 1000 // 10


def extra_for(driver_cuda: Version | None) -> str:
    """Name what to install for a driver, as pip takes it."""
    return f'"gpufs[cu{12 if driver_cuda and driver_cuda < (13, 0) else 13}]"'


def find_misfit(driver_cuda: Version | None, compiler: Version, linker: Version, target: Capability) -> Misfit | None:
    """Say why NVRTC and nvJitLink of these versions cannot make the library's code for a GPU, if they cannot.

    They may be of a later minor version than the driver, since it is given machine code.
    """
    afresh = f"Install {extra_for(driver_cuda)} with pip in a fresh environment."
    if compiler < _OLDEST:
        return Misfit(f"NVRTC is of CUDA {dotted(compiler)}, and gpufs needs {dotted(_OLDEST)} for `ld.b128`", afresh)
    if driver_cuda and compiler[0] > driver_cuda[0]:
        return Misfit(f"the compilers are of CUDA {dotted(compiler)}, and the driver of {dotted(driver_cuda)}", afresh)
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    if (code := 10 * target[0] + target[1]) not in known:
        fix = 'Install "gpufs[cu12]" with pip in a fresh environment.' if code < min(known) else afresh
        return Misfit(f"CUDA {dotted(compiler)} cannot compile for {architecture(target)}", fix)
    if linker < compiler:
        package = "nvidia-nvjitlink-cu12" if compiler[0] == 12 else "nvidia-nvjitlink"
        fix = f'Run `pip install "{package}=={dotted(compiler)}.*"`.'
        return Misfit(f"nvJitLink {dotted(linker)} cannot link the code of NVRTC {dotted(compiler)}", fix)
    return None


def _driver_cuda() -> Version | None:
    try:
        status, version = driver.cuDriverGetVersion()
    except RuntimeError:  # Compiling needs no driver.
        return None
    return None if status else unpack(version)


def checked_versions(target: Capability) -> tuple[Version, Version, Version]:
    """Return the versions of NVVM, NVRTC and nvJitLink. Raise ImportError unless they can serve this GPU."""
    try:
        front_end, compiler, linker = nvvm.version(), nvrtc.nvrtcVersion()[1:], nvjitlink.version()
    except RuntimeError as error:
        advice = 'install the extra for the CUDA version that nvidia-smi shows: "gpufs[cu12]" or "gpufs[cu13]"'
        raise ImportError(f"gpufs cannot find CUDA's compiler libraries; {advice}") from error
    if misfit := find_misfit(_driver_cuda(), compiler, linker, target):
        raise ImportError(f"gpufs cannot compile for this GPU: {misfit.cause}. {misfit.fix}")
    return front_end, compiler, linker
