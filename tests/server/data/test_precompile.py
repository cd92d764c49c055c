"""The server's first compile, in several processes."""

import subprocess

from support import python

from rpc_server.data import precompile

# It has CPUs enough for children, and prints how many of the workers' functions it compiled itself.
COLD_START = """
from rpc_server.data import precompile
precompile.count_children = lambda: 16
precompile.compile_all()
print(sum(len(function.stats.cache_misses) for function in precompile._UNITS))
"""


def test_children_compile_all_of_it(tmp_path):
    assert int(subprocess.check_output(**python(COLD_START, GPUFS_CACHE_DIR=str(tmp_path)))) == 0


def test_a_start_goes_on_if_no_child_can_be_started(monkeypatch):
    answers = iter([False, False])
    monkeypatch.setattr(precompile, "is_compiled", lambda function: next(answers))
    monkeypatch.setattr(precompile, "count_children", lambda: 16)
    monkeypatch.setattr("sys.executable", "/absent")
    precompile.compile_all()
    assert not list(answers)
