"""Compiling a function only as far as its callers need: to LLVM's IR, which they link and optimise with their own.

Numba would also optimise it and make machine code of it, with all that it calls, at every level of the call tree. None
of that code would run, and it would take a third of the server's compile.
"""

from typing import Any

from numba.core import codegen, compiler


class _Library(codegen.JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        """Leave that to the caller's library."""

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class InnerCompiler(compiler.Compiler):
    """Numba's pipeline, less the machine code. Its results have no entry point."""

    def compile_extra(self, func: Any) -> Any:
        self.state.flags.no_compile = True
        self.state.library = _Library(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)
