import errno
import os

import numpy as np
from volumes import fails_with, noise

from rpc_server.stores.volume.extents import extents_of
from rpc_server.stores.volume.members import Member
from rpc_server.wire.file_io import closing_fd


def test_extents_are_moved_whole_or_the_call_says_why_not(tmp_path):
    data, extents = np.frombuffer(noise(40), np.uint8), extents_of(np.array([30, 40, 0, 60]), 10)
    assert extents.tolist() == [[30, 20], [0, 10], [60, 10]]
    with closing_fd(os.open(tmp_path / "f", os.O_RDWR | os.O_CREAT)) as fd:
        member, found = Member(fd), np.zeros_like(data)
        member.write_extents(data, extents)
        assert os.pread(fd, 99, 0) == bytes(data[20:30]) + bytes(20) + bytes(data[:20]) + bytes(10) + bytes(data[30:])
        assert member.read_extents(found, extents) and bytes(found) == bytes(data)
        member.trim(65)
        assert not member.read_extents(found, extents)
        with fails_with(errno.EINVAL):
            member.write_extents(data, np.array([[0, 20], [-1, 20]]))
