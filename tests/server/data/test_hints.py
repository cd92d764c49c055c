"""Hints bring bytes into the host's page cache."""

import mmap

import pytest
from disk import cached_pages, make_cold_file
from support import make_file, wait_until

from rpc_server.data.worker_state import Worker
from rpc_server.wire.protocol import HINT_ENTRIES, MAX_HINT_UNITS, SEQUENCE_MASK

UNIT = 4096


def cached_units(path):
    return cached_pages(path).repeat(mmap.PAGESIZE // UNIT)


def taken(client):
    totals = client.call("totals")
    return totals["hints"], totals["hints_dropped"]


def test_the_longest_hint_wakes_a_worker_and_is_read_whole(connect, tmp_path, queued):
    make_cold_file(tmp_path / "f", 2 * MAX_HINT_UNITS * UNIT)
    client = connect()
    inode = client.open(b"f")
    wait_until(lambda: client.worker[Worker.PARKED // 8])
    client.hint(inode, 1000, MAX_HINT_UNITS)
    wait_until(lambda: cached_units(tmp_path / "f")[1000:][:MAX_HINT_UNITS].all())
    assert not cached_units(tmp_path / "f")[:500].any()
    assert taken(client) == (1, 0)


def test_bad_hints_are_dropped_and_the_next_is_followed(connect, tmp_path, queued):
    make_cold_file(tmp_path / "f", 1 << 20)
    client = connect(process=True)
    inode = client.open(b"f")
    bad = [(inode + 1, 0, 1), (1000, 0, 1), (inode, -1, 1), (inode, 0, 0), (inode, 0, MAX_HINT_UNITS + 1)]
    for hint in [*bad, (inode, (1 << 43) - 1, MAX_HINT_UNITS), (inode, 200, 1)]:
        client.hint(*hint)
    wait_until(lambda: cached_units(tmp_path / "f")[200])
    assert taken(client) == (2, len(bad))
    assert not cached_units(tmp_path / "f")[:100].any()


@pytest.mark.parametrize("ticket", [0, SEQUENCE_MASK - 100])
def test_a_worker_that_is_overrun_serves_requests_and_skips_to_the_newest_hints(
    connect, tmp_path, jobs_may_run, ticket
):
    make_cold_file(tmp_path / "cold", 8 << 20)
    warm = make_file(tmp_path / "warm", 100)
    client = connect(ticket=ticket)
    inode, count = client.open(b"cold"), 5 * HINT_ENTRIES + 3
    for unit in range(count):
        client.hint(inode, unit, 1)
    wait_until(lambda: client.worker[Worker.HINT_JOBS // 8])
    assert client.read([(client.open(b"warm"), 0, 100)]) == [bytes(warm)]
    jobs_may_run.set()
    wait_until(lambda: sum(taken(client)) == count)
    assert taken(client)[1] > 3 * HINT_ENTRIES
    wait_until(lambda: cached_units(tmp_path / "cold")[count - HINT_ENTRIES : count].all())


def test_a_file_that_is_read_directly_gets_no_hints(connect, tmp_path):
    make_cold_file(tmp_path / "f", 1 << 20)
    client = connect(direct_io=True)
    inode = client.open(b"f")
    client.read([(inode, 0, 1)])
    if not client.total("direct_reads"):
        pytest.skip("the temporary folder refuses O_DIRECT")
    client.hint(inode, 0, 100)
    wait_until(lambda: taken(client) == (0, 1))
