"""From the device library's source to the files that kernels link."""

import contextlib
import ctypes
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cuda import core
from cuda.bindings import nvjitlink
from numba import cuda, types

from gpufs.device.entry import bulk, calls, cursors, gather, integrity, row_ranges, scatter, service
from gpufs.device.layout import WHOLE_WARP, Fs, State
from gpufs.device.warp import primitives
from gpufs.device.warp.linkage import OUTLINED, Callers, device, outlined_signature, signature, symbol, word_names
from gpufs.device.warp.memory import load_constant
from gpufs.device.warp.polynomials import POLYNOMIALS
from gpufs.device.warp.sums import Kind

Capability = tuple[int, int]

PRIMITIVES = "primitives.ltoir"
RUNTIME = "runtime.cubin"  # The outlined functions, relocatable.
RUNTIME_PTX = "runtime.ptx"  # The same, to read.
KERNELS = "kernels.cubin"

CPP_ENTRIES = (cursors.move_cursor, cursors.end_cursor)  # That only the header calls.
GATHER_KERNELS = (gather.gather_hits, gather.gather_misses)  # They may have blocks of any size.
SCATTER_KERNELS = (scatter.find_winners, scatter.scatter, scatter.sum_repeats, scatter.scatter_add)
OWN_KERNELS = (service.serve, *GATHER_KERNELS, *SCATTER_KERNELS, row_ranges.read_row_ranges, bulk.move_array)
INTEGRITY_KERNELS = (integrity.protect_blocks, integrity.sum_bytes)

# Matrix products run on pairs of multiprocessors. Blocks that come in pairs too take half as many of those from them.
CLUSTER_BLOCKS = 2

_MACROS = "LANES", "ROW_BYTES", "BURST", "SHORT_BURST", "FOLD_BITS"
_BODY = "__body"  # A definition ends in this until it is optimised, so that no caller can find and inline it.
REGISTERS = 64  # The most that a thread can have in a block of 1024.


def architecture(capability: Capability) -> str:
    return "sm_{}{}".format(*capability)


def entry_file(function: Callable[..., Any]) -> str:
    return f"{function.__name__}.ltoir"


def kernel_name(entry: Callable[..., Any]) -> str:
    return f"{symbol(entry)}_kernel"


def compile_library(capability: Capability) -> dict[str, bytes]:
    """Compile the library, and return each file's contents by its name."""
    functions: list[Any] = [*OUTLINED, *calls.INLINED, *OWN_KERNELS, *INTEGRITY_KERNELS]
    symbols = Counter(map(symbol, functions))
    symbols.update(f"gpufs_{name}" for name in primitives.PRIMITIVE_NAMES.values())
    if shared := [name for name, count in symbols.items() if count > 1]:
        raise AssertionError(f"the linker would quietly take one of the functions named {shared} for another")
    files = {PRIMITIVES: _compile_primitives(capability)}
    for entry in calls.INLINED:
        files[entry_file(entry)] = _compile_inlined(entry, capability)
    ptx = _runtime_ptx(files[PRIMITIVES], capability)
    files[RUNTIME_PTX] = ptx.encode()
    files[RUNTIME] = _assemble(ptx, capability)
    files[KERNELS] = link([*_kernels(OWN_KERNELS, capability), files[PRIMITIVES]], capability, "cubin", files[RUNTIME])
    return files


def compile_integrity(capability: Capability) -> dict[str, bytes]:
    """The kernels of `gpufs.integrity`. They stand alone, so that neither they nor a mount wait for the other's."""
    # They would take twice the registers, and too few warps would be resident to hide their loads.
    return {KERNELS: link(integrity_pieces(capability), capability, "cubin", options=[f"-maxrregcount={REGISTERS}"])}


def integrity_pieces(capability: Capability) -> list[bytes]:
    return [*_kernels(INTEGRITY_KERNELS, capability), _compile_primitives(capability)]


def _compile_primitives(capability: Capability) -> bytes:
    source = Path(primitives.__file__).with_suffix(".cu").read_text()
    macros = [f"{name}={getattr(primitives, name)}" for name in _MACROS]
    macros += [f"{kind.name}={kind.value}" for kind in Kind]
    macros += [f"CRC{bits}_POLYNOMIAL={polynomial:#x}u" for bits, polynomial in POLYNOMIALS.items()]
    return compile_cpp(source, capability, "ltoir", define_macro=macros)


def _kernel_source(entry: Any, capability: Capability) -> str:
    """A kernel's one parameter holds all the words, so that a launch has only one to pass."""
    count, bounds = len(word_names(entry)), "__launch_bounds__(1024)" * (entry in GATHER_KERNELS)
    if entry is gather.gather_misses and capability >= (9, 0):
        bounds += f" __cluster_dims__({CLUSTER_BLOCKS}, 1, 1)"
    call = f"{symbol(entry)}({', '.join(f'given.words[{index}]' for index in range(count))})"
    return f"""extern "C" __device__ long long {symbol(entry)}({", ".join(["long long"] * count)});
               extern "C" __global__ void {bounds} {kernel_name(entry)}(Words<{count}> given) {{ {call}; }}"""


def _kernels(entries: Sequence[Any], capability: Capability) -> list[bytes]:
    """Compile kernels with plain names, since Numba would compile its own anew in every process."""
    words = "template <int COUNT> struct Words { long long words[COUNT]; };"
    kernels = compile_cpp(
        "\n".join([words, *(_kernel_source(entry, capability) for entry in entries)]), capability, "ltoir"
    )
    return [kernels, *(_compile_inlined(entry, capability) for entry in entries)]


def _runtime_ptx(primitives_ltoir: bytes, capability: Capability) -> str:
    """The outlined functions with the primitives inlined, less the PTX header."""
    names = [symbol(function) + _BODY for function in OUTLINED]
    # The optimiser drops what no kernel refers to.
    declarations = "".join(f'extern "C" __device__ void {name}();' for name in names)
    uses = "".join(f"*out++ = (void *){name};" for name in names)
    keeper = compile_cpp(f'{declarations} extern "C" __global__ void keep(void **out) {{{uses}}}', capability, "ltoir")
    pieces = [_compile_outlined(function, capability) for function in OUTLINED]
    ptx = link([*pieces, primitives_ltoir, keeper], capability, "ptx").decode().rstrip("\0")
    ptx = ptx.split(".address_size 64", 1)[1]
    ptx = re.sub(r"^\.visible \.entry keep\(.*?^}", "", ptx, flags=re.MULTILINE | re.DOTALL)
    ptx = re.sub(r"^(\.extern )?\.func(?=.* gpufs_)", ".visible .func", ptx, flags=re.MULTILINE)
    return ptx.replace(_BODY, "")


def _assemble(ptx: str, capability: Capability) -> bytes:
    """Relocatable machine code for PTX functions.

    Of the compilers that pip installs only NVRTC emits that, and it takes only C++. It pastes inline assembly as it is,
    so the assembly closes the function around it, defines ours, and opens another for the rest of that function.
    """
    source = f'extern "C" __device__ void gpufs_before() {{ asm volatile(R"ptx(ret; }} {ptx} .func after() {{)ptx"); }}'
    return compile_cpp(source, capability, "cubin", max_register_count=REGISTERS, split_compile=0)


def compile_python(function: Callable[..., Any], name: str, typed: Any, capability: Capability, inline: bool) -> bytes:
    options = {"abi": "c", "abi_info": {"abi_name": name}, "output": "ltoir", "forceinline": inline}
    return bytes(cuda.compile(function, typed, device=True, cc=capability, **options)[0])


def _compile_inlined(entry: Any, capability: Capability) -> bytes:
    return compile_python(entry.py_func, symbol(entry), signature(entry.py_func), capability, inline=True)


@functools.cache
def _field_loader(count: int) -> Any:
    """Make device code that gives the first fields of an `Fs`: its team, its state, and the rest from State.FS."""
    if count == 2:
        return device(lambda team, state: (team, state))
    earlier, offset = _field_loader(count - 1), State.FS + 8 * (count - 1)
    return device(lambda team, state: earlier(team, state) + (load_constant(state + offset),))  # noqa: RUF005


def _compile_outlined(function: Callable[..., Any], capability: Capability) -> bytes:
    body, load_fields = device(function), _field_loader(len(Fs._fields))
    by_team, by_lane = OUTLINED[function] == Callers.TEAM, OUTLINED[function] == Callers.LANE

    def entry(team: int, state: int, args: Any) -> Any:
        """The lanes meet before they return: see `linkage`."""
        if by_team and team != WHOLE_WARP:
            result = body(Fs(*load_fields(types.int64(team), state)), *args)
            cuda.syncwarp(team)
            return result
        callers = cuda.activemask() if by_lane else WHOLE_WARP
        result = body(Fs(*load_fields(WHOLE_WARP, state)), *args)
        cuda.syncwarp(callers)
        return result

    return compile_python(entry, symbol(function) + _BODY, outlined_signature(function), capability, inline=False)


@contextlib.contextmanager
def keeping_locale() -> Iterator[None]:
    """Restore the thread's locale. NVRTC before 12.6.2 leaves it at "C", which has Python's `open` take ASCII."""
    use_locale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))
    usual = use_locale(None)
    try:
        yield
    finally:
        use_locale(usual)


def compile_cpp(source: str, capability: Capability, output: str, **options: Any) -> bytes:
    options |= {"relocatable_device_code": True, "link_time_optimization": output == "ltoir" or None}
    program = core.Program(source, "c++", core.ProgramOptions(arch=architecture(capability), **options))
    with keeping_locale():
        return bytes(program.compile(output).code)


def link(
    pieces: Iterable[bytes], capability: Capability, output: str, *cubins: bytes, options: Sequence[str] = ()
) -> bytes:
    """Link by nvJitLink itself, since `cuda.core` spells some options as version 13.0 does not take them."""
    flags = [f"-arch={architecture(capability)}", "-lto", *["-ptx"] * (output == "ptx"), *options]
    inputs = [(nvjitlink.InputType.LTOIR, piece) for piece in pieces]
    inputs += [(nvjitlink.InputType.CUBIN, cubin) for cubin in cubins]
    linker = nvjitlink.create(len(flags), flags)

    def fetch(what: str) -> bytes:
        data = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
        getattr(nvjitlink, f"get_{what}")(linker, data)
        return bytes(data)

    try:
        for number, (kind, data) in enumerate(inputs):
            nvjitlink.add_data(linker, kind, data, len(data), f"piece{number}")
        nvjitlink.complete(linker)
        return fetch(f"linked_{output}")
    except nvjitlink.nvJitLinkError as error:
        error.add_note(fetch("error_log").decode(errors="replace").rstrip("\0"))
        raise
    finally:
        nvjitlink.destroy(linker)
