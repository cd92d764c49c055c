"""How the device library's compile is divided among children."""

import functools
import re

from gpufs.cuda import compiler
from gpufs.cuda.sizes import inlined_size
from gpufs.device.entry import calls
from gpufs.device.warp.linkage import OUTLINED, symbol
from rpc_server.wire.children import Children, Job


def test_a_child_compiles_as_this_process_does():
    compile_kernel = functools.partial(compiler.compile_cpp, "__global__ void nothing() {}", output="cubin")
    assert compiler.compile_in_child("a kernel", compile_kernel, (9, 0)) == compile_kernel((9, 0))


def test_a_functions_code_is_the_same_whichever_child_compiled_its_callees():
    job = compiler._library_jobs((9, 0), (9, 0))["gpufs_gopen"]
    share_nothing = Job(functools.partial(eval, "setattr(__import__('gpufs').cuda.shared_code, 'install', int) or b''"))
    with Children(2) as children:
        made = list(dict(children.run({"one": job, "other": job})).values())
    with Children(1) as children:
        made.append(dict(children.run({"set-up": share_nothing, "alone": job}))["alone"])
    texts = [re.sub("//.*", "", ptx.decode()) for ptx in made]
    assert len({compiler._DECLARATION.sub("", text) for text in texts}) == 1
    assert len({frozenset(compiler._DECLARATION.findall(text)) for text in texts}) == 1  # Their order varies.


def test_a_functions_size_counts_what_it_inlines_and_not_what_it_calls():
    sizes = {symbol(function): inlined_size(function) for function in (*OUTLINED, *calls.INLINED)}
    assert 10 * len(calls.gread.py_func.__code__.co_code) < sizes["gpufs_gread"] < sizes["gpufs_fetch"]


def test_joined_ptx_declares_each_function_once_and_before_any_is_defined():
    declaration = ".visible .func (.param .b64 result) gpufs_a\n(\n\t.param .b32 first\n)\n;\n"
    a, b, c = (f".visible .func gpufs_{name}(\n\t.param .b32 first\n)\n{{\n\tret;\n}}\n" for name in "abc")
    assert compiler._join_ptx(map(str.encode, [a, declaration + b, declaration + c])) == declaration + a + b + c
