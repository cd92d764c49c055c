"""The limits that a container puts on a process."""

import os

from rpc_server.wire.cgroups import memory_limit_bytes, usable_cpus


def test_the_memory_limit_is_the_least_of_the_cgroups_and_its_ancestors(tmp_path):
    membership = tmp_path / "membership"
    assert memory_limit_bytes(tmp_path, membership) is None
    (tmp_path / "pod" / "own").mkdir(parents=True)
    membership.write_text("0::/pod/own\n")
    for folder, text, limit in [("pod/own", "max", None), ("", 900, 900), ("pod", 500, 500), ("pod/own", 700, 500)]:
        (tmp_path / folder / "memory.max").write_text(f"{text}\n")
        assert memory_limit_bytes(tmp_path, membership) == limit


def test_a_containers_quota_limits_the_cpus_that_count(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    (tmp_path / "pod" / "own").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/pod/own\n")
    (tmp_path / "pod" / "own" / "cpu.max").write_text("max 100000\n")
    assert usable_cpus(tmp_path, tmp_path / "membership") == 64
    (tmp_path / "pod" / "cpu.max").write_text("650000 100000\n")
    assert usable_cpus(tmp_path, tmp_path / "membership") == 6
