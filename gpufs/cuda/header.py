"""The part of `gpufs.cuh` that is written from the Python definitions: `Fs`, the constants and the entries."""

import errno
import functools
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

from gpufs.cuda.compiler import CPP_ENTRIES
from gpufs.device.entry import calls, lane_calls
from gpufs.device.layout import NONE, PROT_READ, PROT_WRITE, STRIDED, WHOLE_WARP, Call, Fs, View
from gpufs.device.warp.linkage import OUTLINED, Callers, symbol
from rpc_server.wire import protocol

_FLAGS = "O_RDONLY", "O_WRONLY", "O_RDWR", "O_CREAT", "O_EXCL", "O_NOCACHE", "O_NOSYNC", "O_GWRONCE"


class ArrayArgument(NamedTuple):
    """What a kernel gets for an `fs.array`, before its mount. The handle is first, for a `long long` parameter."""

    handle: int
    fd: int
    offset: int
    size_bytes: int
    rows: int


def constants() -> dict[str, int]:
    """Those that are public."""
    flags = {name: getattr(protocol, name) for name in _FLAGS} | {"PROT_READ": PROT_READ, "PROT_WRITE": PROT_WRITE}
    return flags | {name: code for name, code in vars(errno).items() if name.startswith("E")}


def _entries() -> list[Callable[..., Any]]:
    names = [call.name.lower() for call in Call]
    found = [vars(module)[name] for module in (calls, lane_calls) for name in names if name in vars(module)]
    return [cast(Any, entry).py_func for entry in (*found, *CPP_ENTRIES)]


def _words(names: Iterable[str]) -> list[str]:
    return [f"long long {name}" for name in names]


def _struct(kind: Any) -> str:
    return f"struct {kind.__name__} {{ long long {', '.join(kind._fields)}; }};"


def _entry(function: Callable[..., Any]) -> str:
    """Its declaration, and a function that calls it as `linkage.call_outlined` or `call_inlined` does."""
    own = [f"{name}_" for name in inspect.signature(function).parameters][1:]  # One is a keyword of C++.
    callers = OUTLINED.get(function)
    team = "team" if callers == Callers.TEAM else f"{WHOLE_WARP}u"
    if callers is None:
        declared, given = _words(f"fs_{field}" for field in Fs._fields), [f"fs.{field}" for field in Fs._fields]
    else:
        declared, given = ["unsigned team", "long long state"], [team, "fs.state"]
    parameters = ["const Fs &fs", *["unsigned team"] * (callers == Callers.TEAM), *_words(own)]
    return f"""extern "C" __device__ long long {symbol(function)}({", ".join(declared + _words(own))});
__device__ __forceinline__ long long {function.__name__}({", ".join(parameters)}) {{
  const long long result = {symbol(function)}({", ".join(given + own)});
  {"" if callers == Callers.LANE else f"__syncwarp({team});"}
  return result;
}}"""


def _constant(name: str, value: int) -> str:
    """A header that came first may have made it a macro, of the same value."""
    return f"#ifndef {name}\nnamespace gpufs {{ constexpr int {name} = {value}; }}\nusing gpufs::{name};\n#endif"


@functools.cache
def headers() -> dict[str, str]:
    """Each one's text by the name that includes it."""
    private = {
        "NONE": NONE,
        "STRIDED": STRIDED,
        "PATH_BYTES": protocol.PATH_BYTES,
        "SIZE_BITS": View.SIZE_BITS + 0,
        "SIZE_MASK": (1 << View.SIZE_BITS) - 1,
    }
    lines = [
        *(_constant(name, value) for name, value in constants().items()),
        "namespace gpufs {",
        _struct(Fs),
        "namespace detail {",
        _struct(ArrayArgument),
        *(f"constexpr long long {name} = {value};" for name, value in private.items()),
        "}\nnamespace entries {",
        *map(_entry, _entries()),
        "}\n}\n",
    ]
    written = (Path(__file__).parent / "include" / "gpufs.cuh").read_text()
    return {"gpufs.cuh": written, "gpufs_generated.cuh": "\n".join(lines)}
