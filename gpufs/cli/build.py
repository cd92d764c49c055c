"""`gpufs build`: fill the compile cache ahead of the first mount."""

import importlib.util
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer
from numba import cuda

from gpufs.cuda import compiler, library, toolchain
from gpufs.cuda.compiler import Capability
from rpc_server.wire.caches import NotKeptWarning, cache_root, make_root
from rpc_server.wire.client import child_environment, server_command
from rpc_server.wire.text import printable

_ARCH = typer.Option("--arch", metavar="NAME", help="Such as sm_90. Name one or more; by default the GPUs here.")


def _fail(message: str) -> NoReturn:
    typer.echo("\n".join(map(printable, f"gpufs build: {message}".splitlines())), err=True)
    raise typer.Exit(1)


def _choose_targets(names: Sequence[str]) -> list[Capability]:
    try:
        targets = [library.parse_architecture(name) for name in names]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--arch") from None
    if not targets and cuda.is_available():
        targets = [(gpu.compute_capability[0], gpu.compute_capability[1]) for gpu in cuda.gpus]
    if not targets:
        raise typer.BadParameter("there is no GPU here, so name one, as in --arch sm_90", param_hint="--arch")
    if min(targets) < (7, 0):
        message = f"gpufs needs sm_70 or later, not {compiler.architecture(min(targets))}"
        raise typer.BadParameter(message, param_hint="--arch")
    return list(dict.fromkeys(targets))


def _check_cache() -> None:
    try:
        make_root()
        tempfile.TemporaryFile(dir=cache_root()).close()
    except OSError as error:
        _fail(f"cannot write in {cache_root()} ({error.strerror}); set GPUFS_CACHE_DIR to a folder that you can write")


def _compile_for_triton(targets: Sequence[Capability]) -> None:
    """PyTorch may have brought a Triton that gpufs cannot use, which is no reason to fail."""
    if not importlib.util.find_spec("triton"):
        return
    try:
        from gpufs.triton import objects
    except (AttributeError, ImportError) as error:
        typer.echo(printable(f"gpufs build: leaving out gpufs.triton, which cannot be imported: {error}"), err=True)
        return
    for target in targets:
        objects.folder(target)


def _compile(targets: Sequence[Capability]) -> None:
    """Compile for the GPUs, and meanwhile the server."""
    command = server_command("rpc_server.control.prebuild")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=child_environment(), start_new_session=True) as server:
        try:
            with warnings.catch_warnings(action="error", category=NotKeptWarning):
                for target in targets:
                    library.file(compiler.KERNELS, target)
                    library.integrity_file(target)
                _compile_for_triton(targets)
            if status := server.wait():
                raise RuntimeError(f"the server's compile ended with status {status}")
        finally:
            server.kill()


def build(
    arch: Annotated[list[str] | None, _ARCH] = None,
    more: Annotated[list[str] | None, typer.Argument(metavar="NAME", help="More architectures.")] = None,
) -> None:
    """Compile all that a mount and its server need, as for a container's image. It needs no GPU."""
    targets = _choose_targets([*(arch or ()), *(more or ())])
    try:
        for target in targets:  # Before any long work.
            toolchain.checked_versions(target)
        _check_cache()
        _compile(targets)
    except (ImportError, OSError, RuntimeError, NotKeptWarning) as error:
        _fail(str(error))
    names = ", ".join(map(compiler.architecture, targets))
    typer.echo(printable(f"{cache_root()} holds the server, and the device library for {names}"))
