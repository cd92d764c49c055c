import os

import pytest
from volumes import Mount

from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.view import View


@pytest.fixture
def attach(tmp_path):
    """Make a store of `tmp_path`. To the volumes, each is another process."""
    mounts = []

    def make(root=tmp_path, **options):
        mounts.append(Mount(root, **options))
        return mounts[-1]

    yield make
    for mount in mounts:
        mount.abandon()
        os.close(mount.root_fd)


@pytest.fixture
def here(attach):
    return attach()


@pytest.fixture
def no_disk_waits(monkeypatch):
    for name in ("sync", "start_sync"):
        monkeypatch.setattr(Member, name, lambda member: None)


@pytest.fixture
def slow_reads(monkeypatch):
    """The offsets of the reads that compiled code left to Python."""
    offsets, read = [], View.read

    def noted(view, target, length, offset, checksums):
        offsets.append(offset)
        return read(view, target, length, offset, checksums)

    monkeypatch.setattr(View, "read", noted)
    return offsets
