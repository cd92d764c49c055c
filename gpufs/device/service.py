"""What the host asks of the library. It goes through the same protocols as a kernel, so it may run beside one."""

from gpufs.device import calls, descriptors, files
from gpufs.device.layout import Fs, Mailbox, Service
from gpufs.device.linkage import device
from gpufs.device.primitives import LANES, WORD_BYTES, Address, lane_id, load_host, shuffle, store_host, warp_id
from gpufs.device.warp import leads


@device
def _mount(mailbox: Address) -> Fs:
    """Per warp."""
    own = load_host(mailbox + Mailbox.FS + lane_id() * WORD_BYTES)
    return Fs(
        shuffle(own, 0),
        shuffle(own, 1),
        shuffle(own, 2),
        shuffle(own, 3),
        shuffle(own, 4),
        shuffle(own, 5),
        shuffle(own, 6),
        shuffle(own, 7),
        shuffle(own, 8),
        shuffle(own, 9),
        shuffle(own, 10),
        shuffle(own, 11),
        shuffle(own, 12),
    )


@device
def serve(mailbox: Address) -> int:
    """Per warp. An error is left in the mailbox with its Reason, and is not remembered."""
    fs = _mount(mailbox)
    service = load_host(mailbox + Mailbox.SERVICE)
    first = load_host(mailbox + Mailbox.FIRST)
    second = load_host(mailbox + Mailbox.SECOND)
    result = 0
    if service == Service.OPEN:
        result = calls.open_checked(fs, mailbox + Mailbox.PATH, second, first)
    elif service == Service.CLOSE:
        result, taken = descriptors.close(fs, first)
        if taken:
            descriptors.free(fs, first)
    elif service == Service.SIZE:
        record, size, _ = calls.view_file(fs, first)
        result = record if record < 0 else size
    elif service == Service.INVALIDATE:
        for record in range(first + lane_id(), second, LANES):
            files.invalidate(fs, record)
    if warp_id() == 0 and leads():
        store_host(mailbox + Mailbox.RESULT, result)
    return 0
