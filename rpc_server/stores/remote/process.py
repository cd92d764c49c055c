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
    # The GIL changes hands at each receive, so those are to be few. Their buffers are to be used again, not mapped
    # and faulted in anew. Another Python or libc may lack either setting, and is then only slower.
    with contextlib.suppress(AttributeError):
        asyncio.selector_events._SelectorTransport.max_size = _RECEIVE_BYTES  # type: ignore[attr-defined]
    with contextlib.suppress(AttributeError):
        for setting, size_bytes in _KEPT_BY_MALLOC.items():
            ctypes.CDLL(None).mallopt(setting, size_bytes)
