"""What a user is told of the server's compile."""

import os

import numba
import pytest

from rpc_server.wire.caches import announcing_compiles


@pytest.mark.parametrize("at_terminal", [True, False])
def test_only_a_real_compile_is_announced_once_and_only_at_a_terminal(monkeypatch, capsys, at_terminal):
    monkeypatch.setattr(os, "isatty", lambda fd: at_terminal)
    functions = [numba.njit(lambda: 1), numba.njit(lambda: 2)]
    for notice in ("gpufs: compiling the server; this happens once\n" * at_terminal, ""):
        with announcing_compiles():
            assert [function() for function in functions] == [1, 2]
        assert capsys.readouterr().err == notice
