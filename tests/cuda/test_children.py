"""The processes that compile: their results, their failures, and that none outlives its use."""

import contextlib
import functools
import os
import select
import signal
import subprocess
import sys

import pytest
from support import environment

from gpufs.cuda import children, compiler
from gpufs.cuda.children import Children, Job, choose_job, count_children
from gpufs.cuda.sizes import inlined_sizes
from gpufs.device.entry import calls
from gpufs.device.warp.linkage import OUTLINED

PID = "b'%d' % __import__('os').getpid()"
# It has no guard for `__main__`. Its child prints its own pid, and never ends.
PARENT = """
import functools
from gpufs.cuda.children import Children, Job
work = "import os, sys, time; print(os.getpid(), file=sys.stderr, flush=True); time.sleep(1000)"
with Children() as children:
    list(children.run({"sleep": Job(functools.partial(exec, work))}))
"""


def job(expression):
    return Job(functools.partial(eval, expression))


def run(jobs):
    with Children() as pool:
        return dict(pool.run(jobs))


@pytest.mark.parametrize("cpus", [1, 3])
def test_each_job_runs_once_in_as_many_children_as_there_are_cpus(monkeypatch, cpus):
    monkeypatch.setattr(children, "count_children", lambda: cpus)
    results = run({name: job(f"b'{name} ' + {PID}") for name in "abcdefg"})
    assert {name: result.split()[0].decode() for name, result in results.items()} == {name: name for name in "abcdefg"}
    pids = {int(result.split()[1]) for result in results.values()}
    assert len(pids) == cpus
    assert not [pid for pid in pids if os.path.exists(f"/proc/{pid}")]


@pytest.mark.parametrize(("cpus", "room_bytes", "count"), [(1, None, 1), (64, 0, 1), (64, 2 << 30, 2), (2, 9 << 30, 2)])
def test_cpus_and_memory_bound_the_children(monkeypatch, cpus, room_bytes, count):
    monkeypatch.setattr(children, "usable_cpus", lambda: cpus)
    monkeypatch.setattr(children, "memory_room_bytes", lambda: room_bytes)
    assert count_children() == count


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("1 / 0", r"Traceback[\s\S]*ZeroDivisionError"),
        ("__import__('os')._exit(3)", "its process exited with status 3"),
        ("__import__('signal').raise_signal(9)", "its process was ended by signal 9, as when memory runs out"),
    ],
)
def test_a_failure_names_its_job_and_cause_and_waits_for_no_other(monkeypatch, expression, cause):
    monkeypatch.setattr(children, "count_children", lambda: 2)
    with pytest.raises(RuntimeError, match=f"could not compile bad: {cause}"):
        run({"endless": job("__import__('time').sleep(1000)"), "bad": job(expression)})


def test_a_child_that_cannot_start_fails_a_job_that_is_too_large_for_its_socket(monkeypatch, capfd):
    monkeypatch.setattr(children.child, "__file__", "/absent.py")
    with pytest.raises(RuntimeError, match="exited with status 2"):
        run({"large": Job(functools.partial(bytes, bytes(8 << 20)))})
    assert "absent.py" in capfd.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_child_ends_with_its_parent(tmp_path, number):
    (tmp_path / "parent.py").write_text(PARENT)
    with contextlib.ExitStack() as stack:
        command = [sys.executable, tmp_path / "parent.py"]
        parent = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, env=environment()))
        stack.callback(parent.kill)
        assert int(parent.stderr.readline()) != parent.pid
        parent.send_signal(number)
        hang_up = select.poll()
        hang_up.register(parent.stderr, select.POLLHUP)  # The child holds the pipe too.
        assert hang_up.poll(60_000)


def test_a_child_compiles_as_this_process_does():
    compile_kernel = functools.partial(compiler.compile_cpp, "__global__ void nothing() {}", (9, 0), "cubin")
    assert run({"kernel": Job(compile_kernel)}) == {"kernel": compile_kernel()}


def test_long_jobs_go_first_and_to_a_child_that_has_their_parts():
    jobs = {"long": Job(bytes, {"a": 5, "b": 5}), "short": Job(bytes, {"c": 7, "d": 1})}
    assert [choose_job(jobs, compiled) for compiled in (set(), {"c"})] == ["long", "short"]


def test_a_functions_size_counts_what_it_inlines_and_not_what_it_calls():
    sizes = inlined_sizes(calls.INLINED[0])
    assert len(sizes) > 10
    assert sizes.keys().isdisjoint(function.__code__ for function in OUTLINED)


def test_joined_ptx_declares_each_function_once_and_before_any_is_defined():
    declaration = ".visible .func (.param .b64 result) gpufs_a\n(\n\t.param .b32 first\n)\n;\n"
    a, b, c = (f".visible .func gpufs_{name}(\n\t.param .b32 first\n)\n{{\n\tret;\n}}\n" for name in "abc")
    assert compiler._join_ptx([a, declaration + b, declaration + c]) == declaration + a + b + c
