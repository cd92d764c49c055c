"""The one mount that the process keeps for its loads, which take turns.

Its root is "/", or the folder above a URL. A load that needs another root or another GPU replaces it.
"""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

from gpufs.api.mount import Mount, MountSettings
from gpufs.api.paths import WEB_SCHEMES
from gpufs.host.settings import MIN_PAGES
from gpufs.threads import Turns
from rpc_server.wire.remote import is_url

Result = TypeVar("Result")

_PAGE_BYTES = 4096
_HOST_CACHE_BYTES = 256 << 20  # No block is read twice, so this is only room for the fetches under way.

_turns = Turns("a load")
_kept: dict[MountSettings, Mount] = {}  # At most one.


def locate(path: str, storage_options: Mapping[str, Any] | None) -> tuple[MountSettings, str]:
    """Return the settings of a mount that reaches a path or a URL, and its name there. A local one is absolute."""
    options = {"cache_size": MIN_PAGES * _PAGE_BYTES, "page_size": _PAGE_BYTES, "readonly": True}
    if is_url(path):
        root, name = _split_url(path)
        return MountSettings(root, storage_options=storage_options, host_cache_size=_HOST_CACHE_BYTES, **options), name
    if storage_options:
        raise ValueError(f'storage_options is for a URL, such as "s3://bucket/model", not for {path!r}')
    os.stat(path := os.path.expanduser(path))
    # A link to a file keeps its own name and folder, where its format's suffix and its shards are.
    folder, name = (path, "") if os.path.isdir(path) else os.path.split(path)
    return MountSettings("/", **options), os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _split_url(url: str) -> tuple[str, str]:
    """Take the last name out of a URL, and leave its query, or the URL of the archive that it is in."""
    is_web = url.startswith(WEB_SCHEMES)
    first, mark, rest = url.partition("?" if is_web else "::")
    scheme, slashes, place = first.partition("://")
    folder, slash, name = place.rstrip("/").rpartition("/")
    if not (name and (slash or (mark and not is_web))):
        return url, "."
    return f"{scheme}{slashes}{folder}{mark}{rest}", unquote(name, errors="surrogateescape") if is_web else name


def run(settings: MountSettings, gpu: int | None, work: Callable[[Mount], Result]) -> Result:
    """Do some work with the mount, on this GPU. With None any mount will do, and a new one leaves CUDA alone."""
    return _turns.run(_run, settings, gpu, work)


def _run(settings: MountSettings, gpu: int | None, work: Callable[[Mount], Result]) -> Result:
    fs = _kept.get(settings)
    if fs is not None and not fs.closed and gpu in (None, fs.device) and not fs._parts.recovery.has_failed():
        with contextlib.suppress(ConnectionResetError):  # Its server has been lost since the last load.
            return _run_on(fs, work)
    drop()
    fs = _kept[settings] = settings.mount(device="sim" if gpu is None else gpu)
    return _run_on(fs, work)


def _run_on(fs: Mount, work: Callable[[Mount], Result]) -> Result:
    try:
        return work(fs)
    except PermissionError:  # A server has the credentials that the environment had when it started.
        drop()
        raise


def current() -> Mount | None:
    return next(iter(_kept.values()), None)


def drop() -> None:
    """Close the mount, while no other thread is loading."""
    while _kept:
        with contextlib.suppress(OSError):
            _kept.popitem()[1].close(discard=True)


def _forget_after_fork() -> None:
    _turns.tickets.clear()
    _kept.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
