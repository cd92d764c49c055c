"""What the host asks of the library. It goes through the same protocols as a kernel, so it may run beside one."""

from gpufs.device import calls, descriptors, files
from gpufs.device.layout import Client, Fs, Mailbox, Service
from gpufs.device.linkage import device
from gpufs.device.primitives import LANES, lane_id, store_host, warp_id
from gpufs.device.warp import leads


@device
def serve(fs: Fs, service: int, first: int, second: int) -> int:
    """Per warp. An error is left in the mailbox with its Reason, and is not remembered."""
    mailbox = fs.host + Client.MAILBOX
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
