"""The settings of a mount whose root is a URL. Only its server imports fsspec."""

import dataclasses
import importlib.util
import pickle
import re
from collections.abc import Mapping
from typing import Any

from gpufs.host.settings import Settings
from gpufs.units import format_size, parse_size, within
from rpc_server.wire.remote import Remote, library_of

MOST_WORKERS = 2  # By default. They only copy what has come, and spin while they wait for more.

_SLOTS = 128
_BLOCK_BYTES = range(64 << 10, (64 << 20) + 1)
_LEAST_BLOCKS = 64
_MOST_CONNECTIONS = 1024
_FSSPEC_CACHE = re.compile(r"(?:^|::)(simplecache|filecache|blockcache|cached)(?=::|://)")


def pickled(options: Mapping[str, Any]) -> bytes:
    """Pickle a mount's options. An error names no value, since that may be a credential."""
    try:
        return pickle.dumps(dict(options))
    except Exception as error:
        cause = f"the options go to another process, so they must be picklable ({type(error).__name__})"
    raise TypeError(f"{cause}; give plain values, not a session, a client or a lambda")


def for_url(
    url: str,
    settings: Settings,
    storage_options: Mapping[str, Any] | None,
    host_cache_size: int | str | None,
    block_size: int | str | None,
    connections: int | None,
) -> Settings:
    for library in ("fsspec", library_of(url)):
        if importlib.util.find_spec(library) is None:
            raise ImportError(f'mounting this URL needs {library}: pip install "gpufs[remote]"')
    if cache := _FSSPEC_CACHE.search(url):
        raise ValueError(f'"{cache[1]}::" could give old bytes of a changed object; drop it, and set host_cache_size')
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
    remote = Remote(url, pickle.loads(pickled(storage_options or {})), settings.timeout_s)
    block_bytes = remote.block_bytes if block_size is None else parse_size("block_size", block_size)
    if block_bytes not in _BLOCK_BYTES:
        raise ValueError(f'block_size must be from "64KiB" to "64MiB", not {block_bytes} bytes')
    least_bytes = _LEAST_BLOCKS * block_bytes
    cache_bytes = max(remote.cache_bytes, least_bytes)
    cache_bytes = cache_bytes if host_cache_size is None else parse_size("host_cache_size", host_cache_size)
    if cache_bytes < least_bytes:
        least = f"{_LEAST_BLOCKS} blocks, which is {format_size(least_bytes)}"
        raise ValueError(f"host_cache_size must hold {least}, and is {cache_bytes} bytes; raise it or lower block_size")
    connections = remote.connections if connections is None else within("connections", connections, _MOST_CONNECTIONS)
    remote = dataclasses.replace(remote, cache_bytes=cache_bytes, block_bytes=block_bytes, connections=connections)
    return dataclasses.replace(settings, remote=remote, readonly=True, direct_io=False, slots=_SLOTS)
