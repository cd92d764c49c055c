"""`gpufs.cuda.arguments` for numba-cuda-mlir: each kind of argument's check, and the code that makes its words.

That compiler has types of its own and cannot take an array's address in Python, so the code is built as MLIR.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from numba_cuda_mlir._mlir import ir
from numba_cuda_mlir._mlir.dialects import arith, llvm, memref
from numba_cuda_mlir.array_storage import ArrayStorageLayout
from numba_cuda_mlir.lowering_utilities import int_of, memref_data_pointer
from numba_cuda_mlir.numba_cuda import types
from numba_cuda_mlir.numba_cuda.core.errors import TypingError

from gpufs.cuda.arguments import NUMPY_NAMES, encode
from gpufs.device.tables.rows import ANY_DTYPE, dtype_code
from gpufs.device.values import STRIDED

_CONSTANT_SPACE = 4
_NUMPY_NAMES = NUMPY_NAMES | {
    "bf16": "bfloat16",
    "f8E4M3FN": "float8_e4m3fn",
    "f8E4M3FNUZ": "float8_e4m3fnuz",
    "f8E5M2": "float8_e5m2",
    "f8E5M2FNUZ": "float8_e5m2fnuz",
    "f8E8M0FNU": "float8_e8m0fnu",
}
_CHECKED_ELEMENTS = types.Number, types.Boolean, types.NPDatetime, types.NPTimedelta  # But not the integers.


class Converter(NamedTuple):
    check: Callable[[str, Any], None]  # It takes the argument's name and type, and raises TypingError.
    words: Callable[[Any, Any], list[Any]]  # It takes the compiler's builder and the argument's variable.


def word(value: Any, signed: bool = True) -> Any:
    """Make a 64-bit MLIR value of a Python integer or of another MLIR integer."""
    return int_of(value, ir.IntegerType.get_signless(64), signed=signed)


def _check_integer(name: str, given: Any) -> None:
    if not isinstance(given, types.Integer | types.IntEnumMember):
        raise TypingError(f"gpufs: {name} must be an integer, not {given}")


def _check_destination(name: str, given: Any) -> None:
    if not isinstance(given, types.Array):
        raise TypingError(f"gpufs: {name} must be an array, not {given}; for one element, pass a slice")
    if not given.mutable:
        raise TypingError(f"gpufs: {name} is read-only, so nothing can be read into it")


def _check_source(name: str, given: Any) -> None:
    if not isinstance(given, types.Array | types.StringLiteral):
        raise TypingError(f"gpufs: {name} must be an array or a string literal, not {given}")


def _check_path(name: str, given: Any) -> None:
    if not (isinstance(given, types.StringLiteral) or (isinstance(given, types.Array) and given.dtype == types.uint8)):
        raise TypingError(f"gpufs: {name} must be a string literal or a uint8 array (see gpufs.paths), not {given}")


def _integer(builder: Any, variable: Any) -> list[Any]:
    given = builder.get_numba_type(variable.name)
    return [word(builder.load_var(variable), getattr(given, "dtype", given).signed)]


def _span(builder: Any, variable: Any) -> list[Any]:
    given = builder.get_numba_type(variable.name)
    if isinstance(given, types.StringLiteral):
        text = encode(given.literal_value)
        return [_address(_constant_bytes(builder, text + b"\0")), word(len(text))]
    array, layout = builder.load_var(variable), ArrayStorageLayout(given)
    return [_address(memref_data_pointer(array, unit_bytes=layout.unit_bytes)), _size_bytes(array, layout)]


def _row(builder: Any, variable: Any) -> list[Any]:
    given = builder.get_numba_type(variable.name)
    element = given.dtype if isinstance(given, types.Array) else types.uint8
    is_checked = isinstance(element, _CHECKED_ELEMENTS) and not isinstance(element, types.Integer)
    code = dtype_code(_NUMPY_NAMES.get(element.name, element.name)) if is_checked else ANY_DTYPE
    return [*_span(builder, variable), word(code)]


def _address(pointer: Any) -> Any:
    return llvm.ptrtoint(ir.IntegerType.get_signless(64), pointer)


def _size_bytes(array: Any, layout: Any) -> Any:
    """Return an array's size, or STRIDED. The strides decide, since many contiguous slices are typed as any layout."""
    rank, compare = array.type.rank, arith.CmpIPredicate
    _, _, *metadata = memref.extract_strided_metadata(array)
    size_bytes, is_strided = word(layout.itemsize), arith.constant(ir.IntegerType.get_signless(1), 0)
    for axis in reversed(range(rank)):
        length, stride_bytes = word(metadata[axis]), arith.muli(word(metadata[rank + axis]), word(layout.unit_bytes))
        has_gaps = arith.andi(
            arith.cmpi(compare.sgt, length, word(1)), arith.cmpi(compare.ne, stride_bytes, size_bytes)
        )
        size_bytes, is_strided = arith.muli(size_bytes, length), arith.ori(is_strided, has_gaps)
    return arith.select(arith.andi(is_strided, arith.cmpi(compare.sgt, size_bytes, word(0))), word(STRIDED), size_bytes)


def _constant_bytes(builder: Any, data: bytes) -> Any:
    """Return a generic pointer to bytes in constant memory. Their name is their hash, since modules merge by name."""
    name, module = f"gpufs_text_{hashlib.sha256(data).hexdigest()[:32]}", builder.mlir_gpu_module.bodyRegion.blocks[0]
    if not any(isinstance(each, llvm.GlobalOp) and each.sym_name.value == name for each in module):
        with ir.InsertionPoint.at_block_begin(module):
            llvm.GlobalOp(
                ir.Type.parse(f"!llvm.array<{len(data)} x i8>"),
                name,
                ir.Attribute.parse("#llvm.linkage<internal>"),
                addr_space=_CONSTANT_SPACE,
                constant=True,
                value=ir.Attribute.parse('"{}"'.format("".join(f"\\{byte:02X}" for byte in data))),
            )
    return llvm.addrspacecast(llvm.PointerType.get(), llvm.mlir_addressof(llvm.PointerType.get(_CONSTANT_SPACE), name))


CONVERTERS = {  # By `binding.Kind.convert`.
    "integer": Converter(_check_integer, _integer),
    "destination": Converter(_check_destination, _span),
    "source": Converter(_check_source, _span),
    "row_destination": Converter(_check_destination, _row),
    "row_source": Converter(_check_source, _row),
    "path_span": Converter(_check_path, _span),
}
