"""What device functions pass to each other: named tuples of words, and the sentinels that stand for no result."""

from typing import NamedTuple

from gpufs.device.codes import Reason

Address = int

NONE = -1  # In place of an index, such as a frame or a lane. No variable may hold both it and an error.

# In place of a count or a frame, to say why there is none yet. Each is at most PENDING, and no error is.
PENDING = -(1 << 30)  # Try again.
ABSENT = PENDING - 1  # Try again, but fetch without looking: no page had a frame a moment ago.
DIRTY_VICTIM = PENDING - 2  # Try again after `writeback.make_room`: the frame to take is dirty.
SET_BUSY = PENDING - 3  # No frame of the set can be taken now, but one will come free.
SET_BLOCKED = PENDING - 4  # None will: they are all mapped or STUCK.
TOO_MANY_VIEWS = PENDING - 5  # Only the end of another view can make room for this one.
STRIDED = PENDING - 6  # The size of a buffer that is not contiguous.
CONTENDED = PENDING - 7  # Try again at once: another lane was changing the set, or this one has changed it.
IN_PAGES = PENDING - 8  # A long row overlaps a dirty page, so it is to be read from pages.
assert -2 * max(Reason) > PENDING


class File(NamedTuple):
    """An open file as one call sees it."""

    word: int  # Its descriptor's, or an error.
    size: int
    epoch: int  # In which it had that size.


class Span(NamedTuple):
    """A range of a file, and the buffer for it."""

    buffer: Address
    offset: int
    length: int


NO_FILE = File(0, 0, 0)  # For a lane that only helps its team. It names inode 0, which is safe to look at.
