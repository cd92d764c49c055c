"""The calls, as builtins of Triton's language. They run while a kernel is compiled, and check its arguments then.

A call writes a record of each element to a table, has the program's threads call an entry, and loads the results.
`entries` describes the table.
"""

import math
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.language import core

from gpufs.device.tables.rows import ANY_DTYPE, dtype_code
from gpufs.device.warp.linkage import symbol
from gpufs.device.warp.primitives import WORD_BYTES
from gpufs.triton import entries, objects
from gpufs.triton.arguments import MARK, ArrayArgument, FileArgument, MountArgument
from gpufs.triton.linking import TABLE

_NUMPY_NAMES = {
    "int1": "bool",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5": "float8_e5m2",
    "fp8e5b16": "float8_e5m2fnuz",
}
_KINDS = {MountArgument._fields: "a mount", ArrayArgument._fields: "an array", FileArgument._fields: "a file"}
_HEADER_BYTES, _RECORD_BYTES = entries.HEADER_WORDS * WORD_BYTES, entries.RECORD_WORDS * WORD_BYTES

assert (entries.BUFFER, entries.SIZE, entries.PLACE, entries.FD) == (0, 1, 2, 3), "_STORE writes them in this order"
_STORE = "st.v2.b64 [$1], {$2, $3}; st.v2.b64 [$1+16], {$4, $5}; mov.b64 $0, 0;"
_LOAD = f"ld.b64 $0, [$1+{entries.SIZE * WORD_BYTES}];"


def _fields_of(value: Any) -> tuple[str, ...]:
    return tuple(value.type.fields or ()) if isinstance(value, core.tuple) else ()


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


class _Call:
    """One use of a call in a kernel. `semantic` is Triton's builder of operations."""

    def __init__(self, name: str, semantic: Any) -> None:
        self._name, self._semantic = name, semantic
        if semantic.builder.options.num_ctas != 1:
            raise ValueError(f"gpufs: {name} needs num_ctas=1")

    def _wrong(self, argument: str, wanted: str, value: Any) -> TypeError:
        found = value.dtype if isinstance(value, tl.tensor) else _KINDS.get(_fields_of(value), repr(_plain(value)))
        return TypeError(f"gpufs: the argument `{argument}` of {self._name} must be {wanted}, not {found}")

    def _constant(self, number: int) -> Any:
        return self._semantic.full([], number, tl.int64)

    def number_of(self, argument: str, value: Any, kind: Any, wanted: str) -> Any:
        """Undo `arguments.word` for a mount, an array or a file."""
        if _fields_of(value) != kind._fields:
            raise self._wrong(argument, f"{wanted}, passed to the kernel as it is", value)
        return self._semantic.ashr(self._semantic.xor_(value.values[0], self._constant(MARK)), self._constant(1))

    def integers(self, argument: str, value: Any, wanted: str = "integers") -> Any:
        if isinstance(number := _plain(value), int) and not isinstance(number, bool):
            return self._constant(number)
        if not (isinstance(value, tl.tensor) and value.dtype.is_int() and value.dtype != tl.int1):
            raise self._wrong(argument, wanted, value)
        return self._semantic.cast(value, tl.int64)

    def addresses(self, buf: Any) -> Any:
        if not (isinstance(buf, tl.tensor) and buf.dtype.is_ptr()):
            raise self._wrong("buf", "pointers, one for each element", buf)
        if buf.dtype.const:
            raise TypeError(f"gpufs: the argument `buf` of {self._name} is `tl.const`, so nothing can be read into it")
        return self._semantic.cast(buf, tl.int64)

    def booleans(self, mask: Any) -> Any:
        if _plain(mask) is None or isinstance(_plain(mask), bool):
            return self._semantic.to_tensor(_plain(mask) is not False)
        if not (isinstance(mask, tl.tensor) and mask.dtype == tl.int1):
            raise self._wrong("mask", "booleans", mask)
        return mask

    def _common_shape(self, given: dict[str, Any]) -> list[int]:
        """Return the shape of `buf`. The others must broadcast to it, or several elements would share a buffer."""
        shape = [_plain(size) for size in given["buf"].shape]
        for argument, value in given.items():
            own = [_plain(size) for size in value.shape]
            if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
                wanted = f"broadcast to the shape of `buf`, {shape}, which has a pointer for each element"
                raise ValueError(
                    f"gpufs: the argument `{argument}` of {self._name} has the shape {own}; it must {wanted}"
                )
        return shape

    def _assembly(self, text: str, *words: Any) -> Any:
        constraints = "=l" + ",l" * len(words)
        return tl.inline_asm_elementwise(text, constraints, words, tl.int64, False, 1, _semantic=self._semantic)

    def _records(self, table: Any, shape: list[int]) -> Any:
        """The address of each element's record."""
        semantic, index = self._semantic, self._constant(0)
        if shape:
            index = semantic.cast(semantic.reshape(semantic.arange(0, math.prod(shape)), shape, False), tl.int64)
        first = semantic.add(table, self._constant(_HEADER_BYTES), False)
        return semantic.add(first, semantic.mul(index, self._constant(_RECORD_BYTES), False), False)

    def make(self, entry: Callable[..., int], fs: Any, given: dict[str, Any], place: str, *scalars: Any) -> Any:
        """Emit the call. `given` has the arguments that may differ by element, and `place` names the row or offset."""
        semantic, shape = self._semantic, self._common_shape(given)
        count, zero = math.prod(shape), self._constant(0)
        table = self._assembly(f"cvta.shared.u64 $0, {TABLE}{_HEADER_BYTES + count * _RECORD_BYTES};")
        records = self._records(table, shape)
        buffers = semantic.where(given["mask"], given["buf"], self._constant(entries.MASKED))
        sizes = semantic.where(given["mask"], given["nbytes"], zero)
        words = fs, table, self._constant(count), *scalars

        semantic.debug_barrier()  # The program is done with the last call's table, and with what the buffers held.
        self._assembly(_STORE, records, buffers, sizes, given[place], given.get("fd", zero))
        declared = {(tl.int64,) * len(words): (symbol(entry), tl.int64)}
        core.extern_elementwise("", "", list(words), declared, is_pure=False, _semantic=semantic)
        semantic.debug_barrier()  # The entry has its own. This one keeps Triton from moving a load before the call.
        return self._assembly(_LOAD, records)


def _element_code(buf: Any) -> int:
    element = buf.dtype.element_ty
    is_checked = element.is_floating() or element == tl.int1
    return dtype_code(_NUMPY_NAMES.get(element.name, element.name)) if is_checked else ANY_DTYPE


@core.builtin
def gread_row(fs: Any, a: Any, i: Any, buf: Any, nbytes: Any, mask: Any = None, _semantic: Any = None) -> Any:
    """For each pointer of `buf`, read row `i` of an `fs.array` into the `nbytes` bytes there.

    Return int64s in the shape of `buf`: a row's size in bytes, a negative errno, or 0 where `mask` is false. It gives
    ERANGE unless `0 <= i < len(a)`, and EINVAL if `nbytes` is less than a row or `buf` points to another dtype.
    Pointers to integers take any array's bytes. Any later `tl.load` of the program sees the rows.
    """
    call = _Call("gread_row", _semantic)
    state = call.number_of("fs", fs, MountArgument, "a mount")
    handle = call.number_of("a", a, ArrayArgument, "an `fs.array`")
    given = {"i": call.integers("i", i), "buf": call.addresses(buf), "nbytes": call.integers("nbytes", nbytes)}
    given["mask"] = call.booleans(mask)
    return call.make(objects.triton_read_rows, state, given, "i", handle, call.integers("buf", _element_code(buf)))


@core.builtin
def ggather(fs: Any, fd: Any, buf: Any, nbytes: Any, offset: Any, mask: Any = None, _semantic: Any = None) -> Any:
    """For each pointer of `buf`, read `nbytes` bytes from a byte offset of a file. `fd` is a `File` or descriptors.

    Return int64s in the shape of `buf`: a count, which is short only at the end of the file; a negative errno; or 0
    where `mask` is false. Any later `tl.load` of the program sees the bytes.
    """
    call = _Call("ggather", _semantic)
    state = call.number_of("fs", fs, MountArgument, "a mount")
    if _fields_of(fd) == FileArgument._fields:
        fd = call.number_of("fd", fd, FileArgument, "a file")
    given = {"fd": call.integers("fd", fd, "a file of `fs.open`, or descriptors"), "buf": call.addresses(buf)}
    given |= {"nbytes": call.integers("nbytes", nbytes), "offset": call.integers("offset", offset)}
    given["mask"] = call.booleans(mask)
    return call.make(objects.triton_gather, state, given, "offset")
