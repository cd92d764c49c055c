"""O_NOCACHE. The host is made current for the range first. Where it cannot be, the cache serves after all."""

from gpufs.device import direct
from gpufs.device.flush import flush_range
from gpufs.device.layout import Fs
from gpufs.device.linkage import outlined
from gpufs.device.primitives import Address, sync_warp
from gpufs.device.read import read
from gpufs.device.warp import leads
from gpufs.device.write import grow, write
from rpc_server.protocol import Op


@outlined
def read_uncached(fs: Fs, record: int, size: int, epoch: int, target: Address, offset: int, length: int) -> int:
    """Per warp."""
    length = min(length, size - offset)
    if length <= 0:
        return 0
    if flush_range(fs, record, offset, offset + length) < 0:
        return read(fs, record, size, epoch, target, offset, length)
    return direct.transfer(fs, Op.READ + 0, record, target, offset, length)


@outlined
def write_uncached(fs: Fs, record: int, size: int, epoch: int, source: Address, offset: int, length: int) -> int:
    """Per warp. A page that is still dirty would later be written back over these bytes."""
    if flush_range(fs, record, offset, offset + length) != 0:
        return write(fs, record, size, epoch, source, offset, length)
    done = direct.transfer(fs, Op.WRITE + 0, record, source, offset, length)
    sync_warp()
    if done > 0 and leads():
        grow(fs, record, size, offset + done)
    return done
