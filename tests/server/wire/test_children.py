"""The processes that compile: their results, their failures, and that none outlives its use."""

import contextlib
import functools
import operator
import os
import select
import signal
import subprocess
import sys

import pytest
from support import environment

from rpc_server.wire import children
from rpc_server.wire.children import Children, Job, count_children
from rpc_server.wire.sharing import Made, Shelf, Want, made_once

PID = "b'%d' % __import__('os').getpid()"
# It has no guard for `__main__`. Its child prints its own pid, and never ends.
PARENT = """
import functools
from rpc_server.wire.children import Children, Job
work = "import os, sys, time; print(os.getpid(), file=sys.stderr, flush=True); time.sleep(1000)"
with Children(1) as children:
    list(children.run({"sleep": Job(functools.partial(exec, work))}))
"""
FAIL = """
import contextlib
from rpc_server.wire.sharing import made_once
with contextlib.suppress(ZeroDivisionError):
    made_once("key", lambda: 1 / 0)
"""


def job(expression):
    return Job(functools.partial(eval, expression))


def run(jobs, most=2):
    with Children(most) as pool:
        return dict(pool.run(jobs))


@pytest.mark.parametrize("cpus", [1, 3])
def test_each_job_runs_once_in_as_many_children_as_there_are_cpus(cpus):
    results = run({name: job(f"b'{name} ' + {PID}") for name in "abcdefg"}, cpus)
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
def test_a_failure_names_its_job_and_cause_and_waits_for_no_other(expression, cause):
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


def test_a_job_waits_for_those_that_it_needs_and_is_given_their_results():
    jobs = {"both": Job(operator.add, ["b", "a"]), "a": job("b'a'"), "b": job("b'b'")}
    assert run(jobs, 3)["both"] == b"ba"


def test_what_children_share_is_made_by_one():
    slow_pid = f"__import__('time').sleep(0.5) or {PID}"
    share = Job(functools.partial(made_once, "key", job(slow_pid).run))
    assert len(set(run(dict.fromkeys("abcde", share), 3).values())) == 1


def test_a_child_that_fails_to_make_a_thing_leaves_none_waiting():
    shelf = Shelf()
    assert [shelf.answers(child, Want("key")) for child in "ab"] == [[("a", None)], []]
    assert shelf.answers("a", Made("key", b"")) == [("b", b"")]
    again = Job(functools.partial(made_once, "key", job("b'made'").run))
    assert run({"fail": job(f"exec({FAIL!r}) or b''"), "again": again}, 1)["again"] == b"made"
