"""Settings of the whole process, for a server that is one remote mount's alone."""

import asyncio.selector_events
import contextlib
import ctypes
import logging

_RECEIVE_BYTES = 1 << 20
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_KEPT_BY_MALLOC = {_TRIM_THRESHOLD: 128 << 20, _TOP_PAD: 64 << 20, _MMAP_THRESHOLD: 32 << 20}


def prepare() -> None:
    # Libraries log URLs, which may hold credentials. With this handler, Python prints none of that.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.getLogger("rpc_server").addHandler(logging.StreamHandler())
    # Few large receives, in place of asyncio's 256 KiB, since the GIL changes hands at each. That saves about a tenth
    # of a download's CPU time. asyncio has no public setting for it; one that ignores this name is only slower.
    with contextlib.suppress(AttributeError):
        asyncio.selector_events._SelectorTransport.max_size = _RECEIVE_BYTES  # type: ignore[attr-defined]
    # Each receive allocates a buffer. Unless malloc keeps those, they are mapped and faulted in anew, which costs 40%
    # more CPU time at the least. Only glibc has this call.
    with contextlib.suppress(AttributeError):
        for setting, size_bytes in _KEPT_BY_MALLOC.items():
            ctypes.CDLL(None).mallopt(setting, size_bytes)
