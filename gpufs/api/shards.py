"""The lists of paths that `Mount.array` takes."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from urllib.parse import quote

from gpufs.api.paths import PathName, encode_within_limit
from rpc_server.formats.recipes import MAX_SHARDS

Shards = Sequence[tuple[bytes, str | None]]  # Each one's path, and the array's name in it.

_MOST_QUOTED = 64


def shards_in(given: Iterable[Any], name: str | None, relative: Callable[[PathName], PathName]) -> Shards:
    """Check a list of paths and of pairs. `name` is for the paths that have none."""
    if isinstance(given, set | frozenset | dict):
        raise TypeError(f"shards are joined in the order of a list, and this is a {type(given).__name__}")
    shards = []
    for shard in given:
        match shard:
            case [str() | bytes() | os.PathLike() as path, str() | None as own]:
                shards.append((encode_within_limit(relative(path)), name if own is None else own))
            case str() | bytes() | os.PathLike():
                shards.append((encode_within_limit(relative(shard)), name))
            case _:
                raise TypeError(f"a shard is a path or a (path, name) pair, not {shard!r:.200}")
        if len(shards) > MAX_SHARDS:
            raise ValueError(f"an array may have {MAX_SHARDS:,} shards at most")
    if not shards:
        raise ValueError("the list of shards is empty; if it came from fs.glob, no path matched")
    return shards


def name_for(shards: Shards) -> bytes:
    """Name an array by a path beside its first shard. An optimizer's files are named so, so this never changes."""
    normal = [(os.path.normpath(path), name) for path, name in shards]
    first, name = normal[0]
    if len(shards) == 1 and name is None:
        return first
    digest = hashlib.sha256(ascii(normal).encode()).hexdigest()[:8]
    if len(shards) > 1:
        return first + f"+{len(shards) - 1}-more-{digest}".encode()
    quoted = quote(name or "", safe="", errors="surrogatepass")
    return first + f"#{quoted if len(quoted) <= _MOST_QUOTED else digest}".encode()
