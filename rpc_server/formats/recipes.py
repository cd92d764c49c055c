"""What a mount and its server tell each other of a *composite*: an array that the server presents as a file of rows.

That is any array whose rows are not one range of one file. The mount sends a `Recipe` under a ticket of its choosing,
gets a `Description`, and opens the path that `path_for` gives. No other path is absolute, so none can be taken for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgpack
import numpy as np

from rpc_server.formats.detect import Container, Wanted, check_arguments, new_layout
from rpc_server.formats.layout import Layout
from rpc_server.formats.source import OneFile
from rpc_server.wire.messages import MAX_CONTROL_BYTES, has_shape

MAX_SHARDS = 1 << 16

_RECIPE = [bytes], [object], bytes, object, int, object, bool, int, float
_DESCRIPTION = bytes, [int], object, bool, int, [(bytes, int, int)]


def path_for(ticket: bytes, name: bytes) -> bytes:
    return b"/%s/%s" % (ticket, name)


def ticket_in(path: bytes) -> bytes | None:
    """Return the ticket of a composite's path, or None for a relative one."""
    return path.split(b"/")[1] if path.startswith(b"/") else None


def name_in(path: bytes) -> bytes:
    """Return what messages call the file that the server has open under this path."""
    return path.split(b"/", 2)[-1] if path.startswith(b"/") else path


class Recipe(NamedTuple):
    shards: Sequence[tuple[bytes, str | None]]  # Each one's path, and the array's name in it.
    wanted: Wanted  # Of each, but for the name.
    is_writable: bool
    cache_bytes: int  # For all of the mount's decoded chunks.
    timeout_s: float

    def pack(self) -> bytes:
        paths, names = zip(*self.shards, strict=True)
        wanted, rest = self.wanted, (self.is_writable, self.cache_bytes, float(self.timeout_s))
        dtype = b"" if wanted.dtype is None else _pack_dtype(wanted.dtype)
        return _pack([paths, names, dtype, wanted.shape, wanted.offset, wanted.format, *rest])

    @classmethod
    def unpack(cls, data: bytes) -> "Recipe":
        paths, names, dtype, shape, offset, format, *rest = _unpack(data, _RECIPE)
        if not 0 < len(paths) <= MAX_SHARDS or not all(isinstance(name, str | None) for name in names):
            raise ValueError("those are no shards")
        dtype = _unpack_dtype(dtype) if dtype else None
        wanted = check_arguments(name=None, dtype=dtype, shape=shape, offset=offset, format=format)
        return cls(list(zip(paths, names, strict=True)), wanted, *rest)


class Span(NamedTuple):
    """The bytes of a file that a shard's rows lie within. Decoded rows have none."""

    path: bytes
    start: int
    end: int


class Description(NamedTuple):
    layout: Layout  # Its rows start at 0.
    is_decoded: bool
    fingerprint: int  # Of where the rows lie. It is the composite's device number.
    spans: Sequence[Span]  # One for each shard.

    def pack(self) -> bytes:
        return _pack([_pack_dtype(self.layout.dtype), self.layout.shape, self.layout.name, *self[1:]])

    @classmethod
    def unpack(cls, data: bytes) -> "Description":
        dtype, shape, name, is_decoded, fingerprint, spans = _unpack(data, _DESCRIPTION)
        layout = Layout(_unpack_dtype(dtype), tuple(shape), 0, name)
        return cls(layout, is_decoded, fingerprint, [Span(*span) for span in spans])


def _pack(fields: list) -> bytes:
    data = bytes(msgpack.packb(fields, unicode_errors="surrogatepass"))
    if len(data) > MAX_CONTROL_BYTES - 1024:  # The rest of its message takes less.
        advice = "mount a folder nearer to them"
        raise ValueError(f"the shards' paths and names take over {MAX_CONTROL_BYTES >> 20} MiB together; {advice}")
    return data


def _unpack(data: bytes, shape: tuple) -> list:
    fields = msgpack.unpackb(data, unicode_errors="surrogatepass", max_array_len=MAX_SHARDS, max_map_len=0)
    if not has_shape(fields, shape):
        raise ValueError("that is no message of gpufs's")
    return list(fields)


def _pack_dtype(dtype: np.dtype) -> bytes:
    """A dtype travels as a .npy file with no rows, since that parser trusts nothing."""
    return new_layout("dtype", Wanted(dtype=dtype, shape=(0,), format="npy"))[1]


def _unpack_dtype(header: bytes) -> np.dtype:
    source = OneFile("dtype", lambda start, count: header[start : start + count], len(header))
    rows = Container(source).rows(Wanted(format="npy"))
    if not isinstance(rows, Layout):
        raise ValueError("that is no dtype")
    return np.dtype((rows.dtype, rows.shape[1:])) if rows.shape[1:] else rows.dtype
