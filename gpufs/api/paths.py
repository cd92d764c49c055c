"""Paths on their way from the host to kernels."""

import contextlib
import errno
import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from rpc_server.wire.protocol import PATH_BYTES
from rpc_server.wire.remote import redacted

PathName = str | bytes | os.PathLike[str] | os.PathLike[bytes]

WEB_SCHEMES = "http://", "https://"

_URL = re.compile(r"[A-Za-z][\w+.-]*://")
_QUERY = re.compile(r"\?.*=")  # A bare "?" may be a wildcard.


def encode(name: PathName) -> bytes:
    path = os.fsencode(name)
    if b"\0" in path:
        raise ValueError(f"a path cannot hold a NUL byte: {name!r}")
    return path


def encode_within_limit(name: PathName) -> bytes:
    path = encode(name)
    if len(path) >= PATH_BYTES:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), os.fspath(name))
    return path


def relative_to_root(path: PathName, root: int | str, follow: bool = True) -> PathName:
    """Turn an absolute path or a URL that lies inside a mount's root into a relative path.

    Any other path is returned as it is, for the server to take or refuse.

    Args:
        root: The descriptor of the root's folder, or its URL.
        follow: Whether a symbolic link outside the root stands for the file inside that it leads to.
    """
    name = os.fsdecode(encode(path))
    if isinstance(root, str):
        return _under_url(name, root) if _URL.match(name) else path
    if not os.path.isabs(name):
        return path
    folder, last = os.path.split(name)
    return (
        _under_folder(name, root)  # First, so that a link inside the root keeps its own name wherever it leads.
        or _under_folder(os.path.join(os.path.realpath(folder), last), root)
        or (follow and _under_folder(os.path.realpath(name), root))
        or path
    )


def _under_folder(name: str, root_fd: int) -> str | None:
    """Return what follows the root in an absolute path, by whatever name the path reaches it."""
    root = os.fstat(root_fd)
    with contextlib.suppress(OSError):
        for slashes in re.finditer("/+|$", name):
            rest = name[slashes.end() :] or "."
            is_root = os.path.samestat(os.stat(name[: slashes.end()]), root)
            if is_root and os.path.normpath(rest).split("/")[0] != "..":
                return rest
    return None


def _under_url(url: str, root: str) -> str:
    is_web = root.startswith(WEB_SCHEMES)
    for spelling in (root, redacted(root)):
        base, mark, query = spelling.partition("?") if is_web else (spelling, "", "")
        name, base = url.removesuffix(mark + query), base.rstrip("/")
        if f"{name}/".startswith(f"{base}/") and not (is_web and _QUERY.search(name)):
            rest = name.removeprefix(base).lstrip("/") or "."
            return unquote(rest, errors="surrogateescape") if is_web else rest
    raise OSError(errno.EXDEV, f"the URL is not under the mount's root, {redacted(root)}", redacted(url))


def paths(names: Iterable[PathName]) -> NDArray[np.uint8]:
    """A matrix with one NUL-terminated path in each row, for a kernel to call `gopen(fs, matrix[i], flags)`."""
    if isinstance(names, str | bytes | os.PathLike):
        raise TypeError(f"gpufs.paths takes a list of paths; for one, write gpufs.paths([{names!r}])")
    encoded = [encode(name) for name in names]
    width = max(map(len, encoded), default=0) + 1
    return np.array(encoded, f"S{width}").view(np.uint8).reshape(len(encoded), width)
