"""The part of `gpufs.cuh` that is written from the Python definitions: `Fs`, the constants and the calls."""

import errno
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

from gpufs.cuda import calls
from gpufs.cuda.binding import KERNEL_CALLS, KernelCall, entry_named
from gpufs.cuda.compiler import CPP_ENTRIES
from gpufs.device.layout import PROT_READ, PROT_WRITE, VIEW_SIZE_BITS, WHOLE_WARP, Fs
from gpufs.device.tables.rows import ANY_DTYPE, dtype_code
from gpufs.device.values import NONE
from gpufs.device.warp.linkage import OUTLINED, Callers, symbol, word_names
from rpc_server.wire import protocol

_FLAGS = "O_RDONLY", "O_WRONLY", "O_RDWR", "O_CREAT", "O_EXCL", "O_NOCACHE", "O_NOSYNC", "O_GWRONCE"
_CUDA_ELEMENTS = {  # CUDA's own headers define these.
    "__half": "float16",
    "__nv_bfloat16": "bfloat16",
    "__nv_fp8_e4m3": "float8_e4m3fn",
    "__nv_fp8_e5m2": "float8_e5m2",
    "__nv_fp8_e8m0": "float8_e8m0fnu",
}
ELEMENT_DTYPES = {"bool": "bool", "float": "float32", "double": "float64"} | _CUDA_ELEMENTS
_OWN_BIT = """__device__ __forceinline__ unsigned own_bit() {
  unsigned bit;
  asm("mov.u32 %0, %%lanemask_eq;" : "=r"(bit));
  return bit;
}"""


class ArrayArgument(NamedTuple):
    """What a kernel gets for an `fs.array`, before its mount. The handle is first, for a `long long` parameter."""

    handle: int
    fd: int
    offset: int
    size_bytes: int
    rows: int


def constants() -> dict[str, int]:
    """The public constants, by name."""
    flags = {name: getattr(protocol, name) for name in _FLAGS} | {"PROT_READ": PROT_READ, "PROT_WRITE": PROT_WRITE}
    return flags | {name: code for name, code in vars(errno).items() if name.startswith("E")}


def _words(names: Iterable[str]) -> list[str]:
    return [f"long long {name}" for name in names]


def _struct(kind: Any) -> str:
    return f"struct {kind.__name__} {{ long long {', '.join(kind._fields)}; }};"


def outlined_symbol(function: Callable[..., Any]) -> str:
    """Name an entry's machine code. One that is otherwise inlined has that only in `exports`."""
    return symbol(function) + "_outlined" * (function not in OUTLINED)


def _entry(function: Callable[..., Any], inlines: bool) -> str:
    """Declare an entry, and a function that calls it as `linkage.call_outlined` or `call_inlined` does."""
    own = word_names(function)[len(Fs._fields) :]
    callers = OUTLINED.get(function)
    team = "team" if callers == Callers.TEAM else f"{WHOLE_WARP}u"
    name = symbol(function) if inlines else outlined_symbol(function)
    is_inlined = inlines and callers is None
    if is_inlined:
        declared, given = _words(f"fs_{field}" for field in Fs._fields), [f"fs.{field}" for field in Fs._fields]
    else:
        declared, given = ["unsigned team", "long long state"], [team, "fs.state"]
    parameters = ["const Fs &fs", *["unsigned team"] * (callers == Callers.TEAM), *_words(own)]
    masks = ["__activemask()"] * (not is_inlined)
    masks.append(f"{team} | detail::own_bit()" if callers == Callers.TEAM else team)
    return f"""extern "C" __device__ long long {name}({", ".join(declared + _words(own))});
__device__ __forceinline__ long long {function.__name__}({", ".join(parameters)}) {{
  const long long result = {name}({", ".join(given + own)});
  {" ".join(f"__syncwarp({mask});" for mask in masks)}
  return result;
}}"""


def _public(call: KernelCall) -> str:
    """The function that users call. Each name gets an underscore, since one is a keyword of C++."""
    name = call.entry.__name__
    parameters = ", ".join(kind.cpp_parameters.format(f"{argument}_") for argument, kind in call.kinds.items())
    words = [kind.cpp_words.format(f"{argument}_") for argument, kind in call.kinds.items()]
    team = ["detail::arrived_team(fs)"] * (OUTLINED.get(call.entry.py_func) == Callers.TEAM)
    return f"""GPUFS_CALL {"int" if call.is_int32 else "long long"} {name}(const Fs &fs, {parameters}) {{
  return entries::{name}({", ".join(["fs", *team, *words])});
}}"""


def _constant(name: str, value: int) -> str:
    """Define a constant, unless a header that came first has made it a macro, of the same value."""
    return f"#ifndef {name}\nnamespace gpufs {{ constexpr int {name} = {value}; }}\nusing gpufs::{name};\n#endif"


def _element_codes() -> list[str]:
    """Define the function that gives the `rows.dtype_code` of what a pointer points to."""
    codes = {"void": ANY_DTYPE} | {element: dtype_code(name) for element, name in ELEMENT_DTYPES.items()}
    return [
        f"__host__ __device__ inline long long dtype_code(const {element} *) {{ return {code}; }}"
        for element, code in codes.items()
    ]


@functools.cache
def headers(inlines: bool = True) -> dict[str, str]:
    """Each header's text, by the name that includes it. `inlines` is false for code that links only machine code."""
    private = {"NONE": NONE, "PATH_BYTES": protocol.PATH_BYTES, "SIZE_BITS": VIEW_SIZE_BITS}
    entries = [entry_named(name) for name in calls.NAMES]
    lines = [
        *(_constant(name, value) for name, value in constants().items()),
        *(f"struct {element};" for element in _CUDA_ELEMENTS),
        "namespace gpufs {",
        _struct(Fs),
        "namespace detail {",
        _struct(ArrayArgument),
        *_element_codes(),
        _OWN_BIT,
        *(f"constexpr long long {name} = {value};" for name, value in private.items()),
        "}\nnamespace entries {",
        *(_entry(cast(Any, entry).py_func, inlines) for entry in (*entries, *CPP_ENTRIES)),
        "}\n}\n",
    ]
    written = (Path(__file__).parent / "include" / "gpufs.cuh").read_text()
    public = "\n".join(map(_public, KERNEL_CALLS))
    return {"gpufs.cuh": written, "gpufs_entries.cuh": "\n".join(lines), "gpufs_calls.cuh": public}
