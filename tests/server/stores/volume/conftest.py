import pytest

from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.view import View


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
