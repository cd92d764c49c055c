"""Having each inlined device function compiled by one child only, and passed to the others as NVVM's IR.

Numba gives NVVM a module of IR for a function and for each that it calls. Those are the same whichever child made them.
"""

import copy
import functools
import pickle
from collections.abc import Callable
from typing import Any

from numba.cuda import codegen, compiler, dispatcher
from numba.cuda.core import bytecode, callconv
from numba.cuda.descriptor import cuda_target

from rpc_server.wire import sharing


class _Module:
    """Stands for a module of IR that is finished, and belongs to the function that `key` names."""

    functions = ()  # None is left for a caller to change.

    def __init__(self, key: str, text: str) -> None:
        self.key, self._text = key, text

    def __str__(self) -> str:
        return self._text


class _Library(codegen.CUDACodeLibrary):
    """A function's modules, with those of all that it calls."""

    def __init__(self, key: str, modules: list[_Module]) -> None:
        super().__init__(cuda_target.target_context.codegen(), key)
        self._modules, self._finalized = modules, True

    @property
    def modules(self) -> list[_Module]:
        return self._modules


_results: dict[str, Any] = {}


def _pack(result: Any) -> bytes:
    """Keep what a caller needs of a compiled function. Callees that are shared go by their keys."""
    modules = dict.fromkeys(result.library.modules)
    callees = list(dict.fromkeys(module.key for module in modules if isinstance(module, _Module)))
    own = [module for module in modules if not isinstance(module, _Module)]
    for function in own[0].functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"  # As its first caller would make it.
    descriptor = copy.copy(result.fndesc)
    descriptor.typemap = descriptor.calltypes = descriptor.call_conv = None
    return pickle.dumps((result.signature, descriptor, list(map(str, own)), callees))


def _unpack(key: str, packed: bytes) -> Any:
    signature, descriptor, texts, callees = pickle.loads(packed)
    context = cuda_target.target_context
    descriptor.call_conv = callconv.CUDACallConv(context)
    modules = [_Module(key, text) for text in texts]
    modules += [module for callee in callees for module in _result(callee).library.modules]
    library = _Library(key, list(dict.fromkeys(modules)))
    return compiler.cuda_compile_result(target_context=context, signature=signature, fndesc=descriptor, library=library)


def _result(key: str, make: Callable[[], bytes] = bytes) -> Any:
    """Return a function as its callers take it. One that a shared function calls is made already."""
    if key not in _results:
        _results[key] = _unpack(key, sharing.made_once(key, make))
    return _results[key]


def _compile_once(function: Any, *types: Any, **options: Any) -> Any:
    compile_here = functools.partial(compiler.compile_cuda, function, *types, **options)
    key = repr((function.__module__, function.__code__.co_qualname, types, options))
    if not sharing.has_one_meaning(function) or " at 0x" in key:  # A function's type is named by its address.
        return compile_here()
    return _result(key, lambda: _pack(compile_here()))


@functools.cache
def install() -> None:
    """Change Numba for good. Only a child may call this."""
    bytecode.FunctionIdentity._unique_ids = sharing.own_numbers()
    dispatcher.compile_cuda = _compile_once
