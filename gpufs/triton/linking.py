"""Linking a Triton kernel to the device library, in place of Triton's last stage. Other kernels keep that stage."""

import re
from typing import Any

from cuda.bindings import nvjitlink
from triton import knobs
from triton.runtime.errors import OutOfResources

from gpufs.cuda import compiler, library
from gpufs.triton import objects

TABLE = "gpufs_table_of_"  # In PTX, this and a count of bytes stand for the address of a call's table.

_TABLES = re.compile(rf"\b{TABLE}(\d+)")
_VERSION = re.compile(r"^\.version (\d+)\.(\d+)", re.MULTILINE)
_SHARED = "global_smem"  # Triton's name for a program's shared memory.
_TABLE_ALIGNMENT = 16
_PROGRAM_REGISTERS, _MOST_REGISTERS, _LANES = 1 << 16, 255, 32


def _place_table(ptx: str, metadata: dict[str, Any]) -> str:
    """Add room for the largest table after Triton's own shared memory. The calls take turns at it."""
    offset = -(-metadata["shared"] // _TABLE_ALIGNMENT) * _TABLE_ALIGNMENT
    metadata["shared"] = offset + max(map(int, _TABLES.findall(ptx)))
    if not re.search(rf"^\.extern \.shared .* {_SHARED}\[\];", ptx, re.MULTILINE):
        declaration = f".extern .shared .align {_TABLE_ALIGNMENT} .b8 {_SHARED}[];"
        ptx = ptx.replace(".address_size 64", f".address_size 64\n{declaration}", 1)
    return _TABLES.sub(f"{_SHARED}+{offset}", ptx)


def _for_linker(ptx: str, linkers_ptx: str) -> str:
    """Lower the version of some PTX to that of the linker's own. Triton writes its assembler's, whatever it uses."""
    major, minor = min(tuple(map(int, _VERSION.findall(text)[0])) for text in (ptx, linkers_ptx))
    return _VERSION.sub(f".version {major}.{minor}", ptx, 1)


def _flags(ptx: str, options: Any) -> list[str]:
    """The linker's flags, with those that Triton would give its assembler."""
    target = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)[0]
    registers = min(_MOST_REGISTERS, _PROGRAM_REGISTERS // (options.num_warps * _LANES))
    assembler = ["--fmad=false"] * (not options.enable_fp_fusion) + (options.ptx_options or "").split()
    flags = [f"-arch={target}", f"-maxrregcount={registers}", *(f"-Xptxas={flag}" for flag in assembler)]
    return flags + ["-lineinfo"] * (not knobs.compilation.disable_line_info)


def _make_cubin(ptx: str, metadata: dict[str, Any], options: Any, capability: compiler.Capability) -> bytes:
    if options.maxnreg is not None and options.maxnreg < compiler.REGISTERS:
        raise OutOfResources(compiler.REGISTERS, options.maxnreg, "registers for gpufs's calls, limited by maxnreg")
    if metadata["num_warps"] != options.num_warps:
        raise ValueError("gpufs: all of a program's warps make a call together, so it cannot use warp_specialize")
    folder = objects.folder(capability)
    ptx = _for_linker(_place_table(ptx, metadata), (folder / objects.PTX).read_text())
    cubins = [(folder / objects.CUBIN).read_bytes(), library.file(compiler.RUNTIME, capability).read_bytes()]
    inputs = [(nvjitlink.InputType.PTX, ptx.encode() + b"\0"), *((nvjitlink.InputType.CUBIN, one) for one in cubins)]
    return compiler.run_linker(inputs, _flags(ptx, options), "cubin")


def install() -> None:
    earlier = knobs.runtime.add_stages_inspection_hook

    def hook(*given: Any) -> Any:
        if not given:  # Triton asks for a part of every kernel's cache key. Ours is in `MountArgument`.
            return earlier() if earlier else ("", "")
        result = earlier(*given) if earlier else None
        backend, stages, options, _, _ = given
        if usual := stages.get("cubin"):

            def make_cubin(ptx: str, metadata: dict[str, Any]) -> bytes:
                if _TABLES.search(ptx):
                    return _make_cubin(ptx, metadata, options, divmod(backend.target.arch, 10))
                return bytes(usual(ptx, metadata))

            stages["cubin"] = make_cubin
        return result

    knobs.runtime.add_stages_inspection_hook = hook
