"""From the device library's source to the files that kernels link."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cuda import core
from numba import cuda

from gpufs.device import calls, primitives, service
from gpufs.device.layout import Fs
from gpufs.device.linkage import OUTLINED, device, outlined_signature, signature, symbol
from gpufs.device.warp import load_fs

Capability = tuple[int, int]

PRIMITIVES = "primitives.ltoir"
RUNTIME = "runtime.cubin"  # The outlined functions, relocatable.
RUNTIME_PTX = "runtime.ptx"  # The same, to read.
SERVICE = "service.cubin"
SERVICE_KERNEL = "gpufs_service"

_BODY = "__body"  # A definition ends in this until it is optimised, so that no caller can find and inline it.
_REGISTERS = 64  # The most that a thread can have in a block of 1024.


def architecture(capability: Capability) -> str:
    return "sm_{}{}".format(*capability)


def entry_file(function: Callable[..., Any]) -> str:
    return f"{function.__name__}.ltoir"


def compile_library(capability: Capability) -> dict[str, bytes]:
    """Each file's contents by its name."""
    source = Path(primitives.__file__).with_suffix(".cu").read_text()
    macros = [f"{name}={getattr(primitives, name)}" for name in ("LANES", "ROW_BYTES", "BURST", "FOLD_BITS")]
    files = {PRIMITIVES: _compile_cpp(source, capability, "ltoir", define_macro=macros)}
    for entry in calls.INLINED:
        files[entry_file(entry)] = _compile_inlined(entry, capability)
    ptx = _runtime_ptx(files[PRIMITIVES], capability)
    files[RUNTIME_PTX] = ptx.encode()
    files[RUNTIME] = _assemble(ptx, capability)
    files[SERVICE] = _service_kernel(files, capability)
    return files


def _service_kernel(files: dict[str, bytes], capability: Capability) -> bytes:
    """`service.serve` as a kernel with a plain name, since Numba would compile one anew in every process."""
    serve = service.serve
    names = [f"word{index}" for index in range(len(Fs._fields) + len(signature(serve).args) - 1)]
    parameters = ", ".join(f"long long {name}" for name in names)
    source = f"""extern "C" __device__ long long {symbol(serve)}({parameters});
                 extern "C" __global__ void {SERVICE_KERNEL}({parameters}) {{ {symbol(serve)}({", ".join(names)}); }}"""
    pieces = _compile_cpp(source, capability, "ltoir"), _compile_inlined(serve, capability)
    return _link([*pieces, files[PRIMITIVES]], capability, "cubin", files[RUNTIME])


def _runtime_ptx(primitives_ltoir: bytes, capability: Capability) -> str:
    """The outlined functions with the primitives inlined, less the PTX header."""
    names = [symbol(function) + _BODY for function in OUTLINED]
    # The optimiser drops what no kernel refers to.
    declarations = "".join(f'extern "C" __device__ void {name}();' for name in names)
    uses = "".join(f"*out++ = (void *){name};" for name in names)
    keeper = _compile_cpp(f'{declarations} extern "C" __global__ void keep(void **out) {{{uses}}}', capability, "ltoir")
    pieces = [_compile_outlined(function, capability) for function in OUTLINED]
    ptx = _link([*pieces, primitives_ltoir, keeper], capability, "ptx").decode().rstrip("\0")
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
    return _compile_cpp(source, capability, "cubin", max_register_count=_REGISTERS)


def _compile_python(function: Callable[..., Any], name: str, types: Any, capability: Capability, inline: bool) -> bytes:
    options = {"abi": "c", "abi_info": {"abi_name": name}, "output": "ltoir", "forceinline": inline}
    return bytes(cuda.compile(function, types, device=True, cc=capability, **options)[0])


def _compile_inlined(entry: Any, capability: Capability) -> bytes:
    return _compile_python(entry.py_func, symbol(entry), signature(entry.py_func), capability, inline=True)


def _compile_outlined(function: Callable[..., Any], capability: Capability) -> bytes:
    body = device(function)

    def entry(state: int, args: Any) -> Any:
        return body(load_fs(state), *args)

    return _compile_python(entry, symbol(function) + _BODY, outlined_signature(function), capability, inline=False)


def _compile_cpp(source: str, capability: Capability, output: str, **options: Any) -> bytes:
    options |= {"relocatable_device_code": True, "link_time_optimization": output == "ltoir" or None}
    program = core.Program(source, "c++", core.ProgramOptions(arch=architecture(capability), **options))
    return bytes(program.compile(output).code)


def _link(pieces: Iterable[bytes], capability: Capability, output: str, *cubins: bytes) -> bytes:
    options = core.LinkerOptions(arch=architecture(capability), link_time_optimization=True, ptx=output == "ptx")
    objects = [*map(core.ObjectCode.from_ltoir, pieces), *map(core.ObjectCode.from_cubin, cubins)]
    return bytes(core.Linker(*objects, options=options).link(output).code)
