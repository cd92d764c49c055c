"""One file striped over member files, with parity and checksums. The manual has the format and the protocol.

    store (fds) -> reader (compiled: intact blocks, and those of missing members)
               \\-> view (the state, any read, repairs) -> journal -> batch -> band -> parity
               \\-> writer -> encoder (new rows) -> updates                         \\-> members -> formats, layout
                          \\-> homes (a checkpoint's copying), threads                          \\-> extents

`create` and `upkeep` are for the command line. This module alone imports no compiled code.

The *roster* is the set of members that have missed no write, and a member is *live* if it is there and up to date. The
*pulse* is a few bytes in each member that a writer changes with every step, so that readers need no lock.
"""

import errno
import os

from rpc_server.stores.base import Store

MARKER = "gpufs-volume"
# Errors that tell of this process or this moment. They say nothing about a member, so they never cost one.
PASSING = (
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS),
    *(errno.EAGAIN, errno.EINTR, errno.EBUSY, errno.ETXTBSY, errno.ECANCELED),
)


def link_name(link: int) -> str:
    return f"member-{link}"


def inside(folder: bytes, name: str) -> bytes:
    return os.path.join(folder, name.encode())


def is_volume(base: Store, path: bytes) -> bool:
    """Tell whether a path is a folder with a volume's marker. It may still fail to open."""
    try:
        base.stamp_of_path(inside(path, MARKER))
    except OSError as error:
        if error.errno in (*PASSING, errno.EIO):
            raise
        return False
    return True
