"""The numbers by which the device library and the host name calls and errors to each other."""

from enum import IntEnum, auto

ERRNO_MASK = 0xFFF


class Reason(IntEnum):
    """Within the library an error is `-(errno | reason)`. The reason picks the host's message; kernels never see it."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return (count + 1) * (ERRNO_MASK + 1)

    LANES = auto()
    STRIDED = auto()
    LOCAL = auto()
    NEGATIVE = auto()
    FAILED_OPEN = auto()
    FLAGS = auto()
    TRUNCATE = auto()
    MAX_OPEN = auto()
    MOUNT = auto()  # The mount as a whole has failed.
    QUIET = auto()  # Only returned: it is no fault, and the kernel can deal with it.
    NO_VIEW = auto()
    ELEMENT = auto()
    STUCK = auto()
    MAPPED = auto()
    ACCESS = auto()
    NO_ARRAY = auto()
    NO_ROW = auto()
    SMALL_BUFFER = auto()
    CUT_SHORT = auto()
    CORRUPT = auto()
    DTYPE = auto()
    NEW_HEADER = auto()
    APPENDER = auto()
    NO_PLACE = auto()


class Call(IntEnum):
    """What the report of an error says has failed."""

    GOPEN, GCLOSE, GREAD, GWRITE, GAPPEND, GFSIZE, GFSYNC, GFTRUNCATE = range(8)
    GMMAP, GMSYNC, GMUNMAP, GUNLINK, GRENAME, GMKDIR, GLISTDIR = range(8, 15)
    GGATHER, GSCATTER, GREAD_ROW, GWRITE_ROW, GPREFETCH, GAPPEND_LANE = range(15, 21)
    GATHER = auto()
    SCATTER = auto()
    SCATTER_ADD = auto()
    WINDOWS = auto()
    ELEMENT = auto()  # Of a gpufs::Array.
    HOST = auto()  # The host knows which of its calls it was.


class Service(IntEnum):
    """What `service.serve` does, with its two arguments. A path or a file's bytes are in Completion.DATA."""

    OPEN = auto()  # (flags, length of the path)
    CHANGE_NAME = auto()  # (Op.UNLINK, RENAME or MKDIR, length of the path); a new name of LENGTH follows the path
    CLOSE = auto()  # (fd)
    SIZE = auto()  # (fd)
    INVALIDATE = auto()  # (first inode, end)
    SYNC = auto()  # (fd)
    TRUNCATE = auto()  # (fd, size)
    FLUSH = auto()  # (inode)
    TRUNCATE_AGAIN = auto()  # (inode, size)
    READ = auto()  # (fd, offset)
    WRITE = auto()  # (fd, offset)
    BEGIN_READ = auto()  # (fd, offset), for an array on the host
    BEGIN_WRITE = auto()  # (fd, offset)
    END_WRITE = auto()  # (fd, end)
    END_APPEND = auto()  # (fd, offset)
    # These are for many warps, and report nothing.
    HELP_FLUSH = auto()  # (inode)
    FLUSH_MANY = auto()  # (end of the inodes)
    RESERVE = auto()  # (fd of an array, frames)
    END_RESERVE = auto()  # (its number)
