"""Each kernel call's typing and lowering for numba-cuda-mlir, generated from the declarations in `gpufs.cuda.calls`.

They call the machine code that `gpufs.cuda.exports` gives nvcc, in the way that `linkage.call_outlined` does.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

from numba_cuda_mlir import extending
from numba_cuda_mlir._mlir import ir
from numba_cuda_mlir._mlir.dialects import arith, builtin, func, llvm, nvvm
from numba_cuda_mlir.array_storage import ArrayStorageLayout
from numba_cuda_mlir.lowering_utilities import get_or_insert_function, memref_descriptor_type
from numba_cuda_mlir.numba_cuda import types
from numba_cuda_mlir.numba_cuda.core.errors import TypingError
from numba_cuda_mlir.numba_cuda.typing.templates import AbstractTemplate

from gpufs.cuda import calls
from gpufs.cuda.binding import KERNEL_CALLS, KernelCall, entry_named
from gpufs.cuda.header import outlined_symbol
from gpufs.device.layout import PROT_READ, VIEW_SIZE_BITS, Fs
from gpufs.device.warp.linkage import OUTLINED, Callers
from gpufs.mlir._arguments import CONVERTERS, word

FS_TYPE = types.NamedUniTuple(types.int64, len(Fs._fields), Fs)

_ARRIVED, _OWN_BIT = "activemask.b32 $0;", "mov.u32 $0, %lanemask_eq;"
_Given = dict[str, Any]  # A call's arguments after the mount, by name: their types, or their variables.


def register_calls() -> None:
    for call in KERNEL_CALLS:
        _register_declared(call)
    _register(calls.gmmap, _type_gmmap, _lower_gmmap)
    extending.refresh_registries(include_uninitialized_cuda=False)


def _register(public: Any, type_result: Callable[[_Given], Any], lower: Callable[[Any, Any, Fs, _Given], Any]) -> None:
    parameters = inspect.signature(public)

    class Template(AbstractTemplate):
        key = public
        prefer_literal = True

        def generic(self, args: Sequence[Any], kws: dict[str, Any]) -> Any:
            try:
                given = parameters.bind(*args, **kws).arguments
            except TypeError as error:
                raise TypingError(f"gpufs: {public.__name__}: {error}") from None
            if (mount := given.pop("fs")) != FS_TYPE:
                raise TypingError(f"gpufs: the first argument of {public.__name__} is the mount, not {mount}")
            return type_result(given)(*args, *kws.values())

    def lower_call(builder: Any, target: Any, args: Sequence[Any], kws: Sequence[tuple[str, Any]]) -> None:
        given = parameters.bind(*args, **dict(kws)).arguments
        builder.store_var(target, lower(builder, target, Fs(*builder.load_var(given.pop("fs"))), given))

    extending.typing_registry.register_global(public, types.Function(Template))
    extending.lower_builtin(public, types.VarArg(types.Any))(lower_call)


def _register_declared(call: KernelCall) -> None:
    converters = {name: CONVERTERS[kind.convert] for name, kind in call.kinds.items()}

    def type_result(given: _Given) -> Any:
        for name, converter in converters.items():
            converter.check(name, given[name])
        return types.int64

    def lower(builder: Any, target: Any, fs: Fs, given: _Given) -> Any:
        words = [each for name, converter in converters.items() for each in converter.words(builder, given[name])]
        return _call_entry(builder, call.entry.py_func, fs, words)

    _register(getattr(calls, call.entry.__name__), type_result, lower)


def _lanes(instruction: str) -> Any:
    return llvm.inline_asm(ir.IntegerType.get_signless(32), [], instruction, "=r", has_side_effects=True)


def _call_entry(builder: Any, entry: Callable[..., Any], fs: Fs, words: Sequence[Any]) -> Any:
    """Call an entry as `linkage.call_outlined` does."""
    callers = OUTLINED.get(entry, Callers.WARP)
    team = arith.constant(ir.IntegerType.get_signless(32), -1)
    if callers == Callers.TEAM:
        team = nvvm.match_sync(_lanes(_ARRIVED), fs.state, nvvm.MatchSyncKind.any)
    operands: list[Any] = [team, fs.state, *words]
    results = [ir.IntegerType.get_signless(64)]
    kind = ir.FunctionType.get([operand.type for operand in operands], results)
    callee = get_or_insert_function(outlined_symbol(entry), kind, builder.mlir_gpu_module)
    result = func.call(results, callee.name.value, operands)
    nvvm.bar_warp_sync(_lanes(_ARRIVED))
    nvvm.bar_warp_sync(arith.ori(team, _lanes(_OWN_BIT)) if callers == Callers.TEAM else team)
    return result


def _type_gmmap(given: _Given) -> Any:
    dtype = given.pop("dtype", types.NumberClass(types.uint8))
    if not isinstance(dtype, types.DTypeSpec):
        raise TypingError(f"gpufs: dtype must be a NumPy or Numba type such as np.float32, not {dtype}")
    for name, kind in given.items():
        CONVERTERS["integer"].check(name, kind)
    return types.Tuple([types.Array(dtype.dtype, 1, "C"), types.int64])


def _lower_gmmap(builder: Any, target: Any, fs: Fs, given: _Given) -> Any:
    """Do what the body of `calls.gmmap` does."""
    view_type = builder.get_numba_type(target.name)[0]
    layout = ArrayStorageLayout(view_type)
    words = {name: CONVERTERS["integer"].words(builder, given[name])[0] for name in given if name != "dtype"}
    ordered = words["fd"], words["offset"], words["nbytes"], words.get("prot", word(PROT_READ)), word(layout.itemsize)
    result = _call_entry(builder, cast(Any, entry_named("gmmap")).py_func, fs, ordered)
    is_error = arith.cmpi(arith.CmpIPredicate.slt, result, word(0))
    mapped = arith.select(is_error, word(0), result)
    size_bytes = arith.andi(mapped, word((1 << VIEW_SIZE_BITS) - 1))
    pointer = llvm.inttoptr(llvm.PointerType.get(), arith.addi(fs.pages, arith.shrui(mapped, word(VIEW_SIZE_BITS))))
    count, stride = arith.divui(size_bytes, word(layout.itemsize)), word(layout.itemsize // layout.unit_bytes)
    descriptor = llvm.UndefOp(memref_descriptor_type(1)).result
    for position, value in ([0], pointer), ([1], pointer), ([2], word(0)), ([3, 0], count), ([4, 0], stride):
        descriptor = llvm.insertvalue(descriptor, value, position)
    view = builtin.unrealized_conversion_cast([builder.get_mlir_type(view_type)], [descriptor])
    return view, arith.select(is_error, result, size_bytes)
