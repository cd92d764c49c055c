"""A volume's waiting writes go to its store in one call."""

import errno
import os
import signal

import pytest
from by_hand import Client
from volumes import BLOCK, Volume, all_written, noise

from rpc_server.stores.volume.writer import Writer
from rpc_server.wire.protocol import METADATA_SLOTS, WRITE_SLOTS, Op, Slot


@pytest.fixture
def together(monkeypatch):
    """The number of ranges in each call that writes some together."""
    counts, real = [], Writer.write_together
    monkeypatch.setattr(
        Writer, "write_together", lambda own, updates: (counts.append(len(updates)), real(own, updates))
    )
    return counts


def write_at_once(client, requests, op=Op.WRITE_MASKED, masks=None):
    """Post requests so that the worker finds them all. Each is a list of an inode, bytes and an offset."""
    extents = [[(inode, offset, len(data)) for inode, data, offset in request] for request in requests]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Client, "post", lambda *_: None)
        for index, request in enumerate(requests):
            staged, start = b"".join(data for _, data, _ in request), client.staging(index)
            mask = (masks or {}).get(index, b"\xff" * (len(staged) // 8))
            client.shared.bytes[start : start + len(staged)] = staged
            start += client.geometry.stage_bytes
            client.shared.bytes[start : start + len(mask)] = mask
            client.send(extents[index], index, op)
    client.post(1, *range(METADATA_SLOTS, METADATA_SLOTS + len(requests)))
    return [client.counts(its_extents, index) for index, its_extents in enumerate(extents)]


def contents(client, inode):
    return client.read([(inode, 0, client.geometry.stage_bytes)])[0]


@pytest.mark.parametrize("op", [Op.WRITE, Op.WRITE_MASKED])
def test_waiting_writes_go_together_up_to_a_limit(connect, tmp_path, together, op):
    volume, client = Volume(tmp_path, size=9000), connect(slots=WRITE_SLOTS + 3)
    inode = client.open(b"v", os.O_RDWR)
    ranges = [(noise(1024, number), (number * 37 % 70) * 1024) for number in range(70)]
    requests = [[(inode, *ranges[at]), (inode, *ranges[at + 1])] for at in range(0, 70, 2)]
    assert write_at_once(client, requests, op) == [[1024, 1024]] * 35
    assert together == [2 * WRITE_SLOTS, 6]
    assert {client.field(METADATA_SLOTS + index, Slot.WRITTEN) for index in range(35)} == {2048}
    assert contents(client, inode) == all_written(volume.data, ranges)


def test_other_files_and_masked_bytes_are_kept_out(connect, tmp_path, together):
    first, second, client = Volume(tmp_path, size=20_000), Volume(tmp_path, size=20_000, name="w"), connect()
    v, w, plain = (client.open(name, os.O_RDWR | os.O_CREAT) for name in (b"v", b"w", b"plain"))
    new = noise(64, 1)
    places = [(v, 0)], [(w, 64)], [(v, 128)], [(v, 192)], [(v, 256), (w, 256)], [(plain, 0)]
    requests = [[(inode, new, offset) for inode, offset in request] for request in places]
    assert write_at_once(client, requests, masks={3: b"\xff" * 7 + b"\0"}) == [[64] * len(r) for r in requests]
    assert contents(client, v) == all_written(first.data, [(new, 0), (new, 128), (new[:56], 192), (new, 256)])
    assert contents(client, w) == all_written(second.data, [(new, 64), (new, 256)])
    assert (contents(client, plain), together) == (new, [1, 1])


def test_each_write_gets_its_own_result_if_they_fail_together(connect, tmp_path):
    volume, client = Volume(tmp_path, size=60_000, chunk=1), connect()
    for member in (1, 2, 3):
        volume.spoil(member, 3)
    inode, new = client.open(b"v", os.O_RDWR), noise(64, 1)
    requests = [[(inode, new, offset)] for offset in (0, 9 * BLOCK, 1 << 61, 2 * BLOCK)]
    assert write_at_once(client, requests[:2]) == [[64], [-errno.EIO]]
    assert write_at_once(client, requests[2:]) == [[-errno.EFBIG], [64]]
    assert write_at_once(client, [[(inode, new, 5000)], [(inode, new[::-1], 4990)]]) == [[64], [64]]
    wanted = all_written(volume.data, [(new, 0), (new, 2 * BLOCK), (new, 5000), (new[::-1], 4990)])
    assert client.read([(inode, 0, 9 * BLOCK)]) == [wanted[: 9 * BLOCK]]


def test_writes_that_were_answered_outlast_a_killed_server(connect, tmp_path, here):
    volume, client = Volume(tmp_path, size=30_000), connect(process=True)
    inode, stripe = client.open(b"v", os.O_RDWR), volume.stripe_bytes
    ranges = [(noise(stripe, number), number * stripe) for number in (6, 0, 3)] + [(noise(64), 4 * stripe)]
    write_at_once(client, [[(inode, *each)] for each in ranges])
    os.kill(client.server.pid, signal.SIGKILL)
    client.server.stop(10)
    assert here.contents() == all_written(volume.data, ranges)
