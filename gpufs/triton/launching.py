"""Letting a Triton launch take mounts, arrays and files.

Triton has no hook for a new type of argument, so `JITFunction.run` is wrapped. Every launch goes through it, also those
of `triton.autotune`. One with no such argument is passed on as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import JITFunction, driver

from gpufs.api.array import Array
from gpufs.api.file import File
from gpufs.api.mount import Mount
from gpufs.host.launches import USERS
from gpufs.triton import objects
from gpufs.triton.arguments import ArrayArgument, FileArgument, MountArgument, word


@functools.cache
def _library_name(device: int) -> Any:
    """Name the code that kernels link on a GPU, which must be the current one."""
    return tl.constexpr(objects.folder(divmod(driver.active.get_current_target().arch, 10)).name)


def _mount_argument(fs: Mount) -> MountArgument:
    if fs.device == "sim":
        raise ValueError(f"Triton kernels need a GPU, and {fs!r} is on the simulator")
    if fs.device != (device := driver.active.get_current_device()):
        raise ValueError(f"{fs!r} is not on the current GPU, {device}; launch under torch.cuda.device(fs.device)")
    fs._parts.launches.unseen.add(USERS)  # No event follows the kernel, so a close must wait for the whole GPU.
    return MountArgument(word(fs._device_view().state), _library_name(device))


_CONVERSIONS: dict[type, Callable[[Any], Any]] = {
    Mount: _mount_argument,
    Array: lambda array: ArrayArgument(word(array.__index__())),
    File: lambda file: FileArgument(word(file.fd)),
}
_OURS = frozenset(_CONVERSIONS)


def _converted(value: Any) -> Any:
    return _CONVERSIONS[type(value)](value) if type(value) in _OURS else value


def _launch(run: Callable[..., Any], kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Queue a kernel as a call on each of its mounts and files, so that another thread's close cannot come between."""

    def convert_and_run() -> Any:
        return run(kernel, *map(_converted, args), **{name: _converted(value) for name, value in kwargs.items()})

    launch: Callable[[], Any] = convert_and_run
    for value in (*args, *kwargs.values()):
        if type(value) in _OURS:
            launch = functools.partial(value._lifetime.run, launch)
    return launch()


def install() -> None:
    run = JITFunction.run

    @functools.wraps(run)
    def run_with_files(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _OURS.isdisjoint(map(type, args)) and _OURS.isdisjoint(map(type, kwargs.values())):
            return run(kernel, *args, **kwargs)
        return _launch(run, kernel, args, kwargs)

    JITFunction.run = run_with_files
