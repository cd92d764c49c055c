import pytest

from rpc_server.stores.volume import extents
from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.view import View


@pytest.fixture
def no_disk_waits(monkeypatch):
    for name in ("sync", "start_sync"):
        monkeypatch.setattr(Member, name, lambda *_: None)


@pytest.fixture
def every_call_in_python(monkeypatch):
    """Have each extent go through a member's `write` or `read_into`, where a test can watch it or make it fail."""
    monkeypatch.setattr(extents, "_move", lambda *_: 0)


@pytest.fixture
def slow_reads(monkeypatch):
    """The offsets of the reads that compiled code left to Python."""
    offsets, read = [], View.read

    def noted(view, target, length, offset, checksums):
        offsets.append(offset)
        return read(view, target, length, offset, checksums)

    monkeypatch.setattr(View, "read", noted)
    return offsets
