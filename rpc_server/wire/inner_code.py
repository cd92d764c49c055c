"""Compiling a function only as far as its callers need: to LLVM's IR, which they link and optimise with their own.

Numba would also optimise it and make machine code of it, with all that it calls, at every level of the call tree. None
of that code would run, and it would take a third of the server's compile.

Children that compile together pass that IR to one another, so that each function is compiled by only one.
"""

import functools
import pickle
from typing import Any

from llvmlite import binding
from numba.core import bytecode, codegen, compiler

from rpc_server.wire import sharing


class _Library(codegen.JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        """Leave that to the caller's library."""

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class InnerCompiler(compiler.Compiler):
    """Numba's pipeline, less the machine code. Its results have no entry point."""

    is_shared = False

    def compile_extra(self, func: Any) -> Any:
        state = self.state
        state.flags.no_compile = True
        state.library = _Library(state.targetctx.codegen(), func.__qualname__)
        compile_here = functools.partial(super().compile_extra, func)
        if not self.is_shared or not sharing.has_one_meaning(func):
            return compile_here()
        key = repr((func.__module__, func.__code__.co_qualname, state.args))
        return _unpack(sharing.made_once(key, lambda: _pack(compile_here())), state.targetctx)


def _pack(result: Any) -> bytes:
    """Keep what a caller needs of a compiled function."""
    result.fndesc.typemap = result.fndesc.calltypes = None
    return pickle.dumps((result.signature, result.fndesc, result.library._get_module_for_linking().as_bitcode()))


def _unpack(packed: bytes, context: Any) -> Any:
    signature, descriptor, bitcode = pickle.loads(packed)
    library = _Library(context.codegen(), descriptor.qualname)
    library._shared_module, library._finalized = binding.parse_bitcode(bitcode), True
    return compiler.compile_result(target_context=context, signature=signature, fndesc=descriptor, library=library)


@functools.cache
def share_among_children() -> None:
    """Take from the other children what they compile, and give them the rest. Only a child may call this."""
    bytecode.FunctionIdentity._unique_ids = sharing.own_numbers()
    InnerCompiler.is_shared = True
