"""One file striped over member files, with parity and checksums. notes/volumes.md has the format and the protocol.

    store (fds) -> reader (compiled: sound blocks, and those of missing members)
               \\-> view (the state, any read, repairs) and writer -> journal -> band -> parity
                                                                             \\-> members -> formats, layout

`create` and `upkeep` are for the command line. This module alone imports no compiled code.
"""

import errno

from rpc_server.stores.base import Store

MARKER = "gpufs-volume"


def link_name(link: int) -> str:
    return f"member-{link}"


def inside(folder: bytes, name: str) -> bytes:
    return folder + b"/" + name.encode() if folder else name.encode()


def is_volume(base: Store, path: bytes) -> bool:
    """Whether it is a folder with a marker. It may still fail to open."""
    try:
        base.stamp_of_path(inside(path, MARKER))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO):
            raise
        return False
    return True
