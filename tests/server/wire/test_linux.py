"""What the server needs of its machine."""

import platform

import pytest
from by_hand import Client


def test_an_unknown_cpu_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(OSError, match="x86-64 and AArch64, and this machine is riscv64"):
        Client(tmp_path)
