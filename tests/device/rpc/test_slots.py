"""How many reads are at the server at once."""

import threading

import pytest
from common_kernels import gread_many
from spoiling import make_protected
from stores import hooked_store

from gpufs import O_NOCACHE
from rpc_server.wire.protocol import Verify

WARPS = 6
SLOT_BYTES = 16 << 10
LONG, SHORT = SLOT_BYTES // 2 + 4096, SLOT_BYTES // 2

any_path = pytest.mark.parametrize(
    ("flags", "verify"),
    [(0, Verify.NOTHING), (O_NOCACHE, Verify.NOTHING), (O_NOCACHE, Verify.ALL)],
    ids=["cached", "uncached", "verified"],
)


@pytest.fixture
def most_at_once(mount, tmp_path):
    """Of a read by each warp. The server holds each until all have come, or for `patience_s`."""

    def count(length, patience_s, flags=0, **options):
        held, counts, all_came = set(), [], threading.Event()

        def hold(offset, wanted):
            if wanted == length:  # Not a sidecar's checksums.
                held.add(offset)
                counts.append(len(held))
                if len(held) == WARPS:
                    all_came.set()
                all_came.wait(patience_s)
                held.remove(offset)
            return wanted

        data = bytes(make_protected(tmp_path / "f", WARPS * length))
        slots = {"slots": WARPS, "workers": WARPS, "long_read_slots": 2, "stage_bytes": SLOT_BYTES}
        fs, offsets = mount(store=hooked_store(hold), **slots, **options), range(0, len(data), length)
        with fs.open("f", flags=flags) as file:
            assert gread_many(fs, file.fd, [(at, length) for at in offsets]) == [data[at:][:length] for at in offsets]
        return max(counts)

    return count


@any_path
def test_long_reads_keep_to_their_share_of_the_slots(most_at_once, flags, verify):
    assert most_at_once(LONG, 0.2, flags, verify=verify) <= 2


@any_path
def test_short_reads_take_every_slot(most_at_once, flags, verify):
    assert most_at_once(SHORT, 10, flags, verify=verify) == WARPS


def test_so_do_long_reads_with_direct_io(most_at_once):
    assert most_at_once(LONG, 10, direct_io=True) == WARPS
