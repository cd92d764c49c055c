"""The host's calls on a mount's names.

A change goes through the device library, as a kernel's does, since a scratch file may end with its name. A query goes
straight to the server, and launches nothing.
"""

import errno
import glob
import math
import os
import secrets
import time
from typing import Any, NamedTuple

from gpufs.api import globbing
from gpufs.api.globbing import Listing
from gpufs.api.paths import WEB_SCHEMES, PathName, encode, encode_within_limit, relative_to_root
from gpufs.host.errors import to_exception
from gpufs.host.parts import Parts
from rpc_server.wire import messages
from rpc_server.wire.protocol import Op
from rpc_server.wire.remote import redacted

_SHAPES = {"list": (bytes, bytes, (int, int), bool), "info": (int, bool, [int]), "exists": bool}  # See `Namespace`.
_OF_THE_LINK = errno.ECONNRESET, errno.ETIMEDOUT, errno.EPROTO  # These come with their own message.
_ABSENT = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG
_OUT_OF_REACH = errno.EACCES, errno.ELOOP, errno.EXDEV  # Python's glob passes these over too.


class Info(NamedTuple):
    """What `Mount.info` returns."""

    size: int  # In bytes. A folder's is 0.
    is_dir: bool


class Names:
    """The bodies of `Mount`'s methods of the same names."""

    def __init__(self, root: str, parts: Parts) -> None:
        self._root = root
        self._parts = parts

    def relative(self, path: PathName, follow: bool = True) -> PathName:
        remote = self._parts.settings.remote
        return relative_to_root(path, remote.url if remote else self._parts.link.root_fd, follow)

    def _encode(self, path: PathName, follow: bool = True) -> bytes:
        return encode_within_limit(self.relative(path, follow))

    def mkdir(self, path: PathName) -> None:
        self._parts.calls.change_name(Op.MKDIR, self._encode(path, follow=False))

    def unlink(self, path: PathName) -> None:
        self._parts.calls.unlink(self._encode(path, follow=False))

    def rename(self, old: PathName, new: PathName) -> None:
        names = self._encode(old, follow=False), self._encode(new, follow=False)
        try:
            self._parts.calls.change_name(Op.RENAME, *names)
        except OSError as error:
            error.filename2 = os.fsdecode(names[1])
            raise
        self._parts.composites.renamed(*names)

    def listdir(self, path: PathName) -> list[Any]:
        return _as_given(path, self._list("listdir", self._encode(path)).names)

    def info(self, path: PathName) -> Info:
        name = self._encode(path)
        size, is_dir, inodes = self._query("info", "info", name)
        if inodes:
            # The file is measured again afterwards, since its last dirty bytes may have been written back meanwhile.
            with_unwritten = self._parts.tables.size_if_writing(inodes[0])
            size, is_dir, later = self._query("info", "info", name)
            size = max(size, with_unwritten) if later == inodes else size
        return Info(size, is_dir)

    def glob(self, pattern: PathName) -> list[Any]:
        given, escaped_root = os.fsdecode(encode(pattern)), os.path.join(glob.escape(self._root), "")
        if given.startswith(escaped_root) and not self._parts.settings.remote:
            given = os.path.join(self._root, given.removeprefix(escaped_root))
        relative, prefix = os.fsdecode(self.relative(given, follow=False)), ""
        if os.path.isabs(relative) or os.path.normpath(relative).split("/")[0] == "..":
            raise to_exception("glob", errno.EXDEV, encode(redacted(given) if "://" in given else given))
        if os.path.isabs(given):
            prefix = given.removesuffix(relative) if given.endswith(f"/{relative}") else os.path.join(self._root, "")
        paths = globbing.matches(relative, self._list_if_folder, self._exists)
        return _as_given(pattern, [prefix + path for path in paths])

    def _list(self, call: str, path: bytes) -> Listing:
        remote = self._parts.settings.remote
        try:
            names, folders, identity, is_link = self._query(call, "list", path)
        except FileNotFoundError:
            if not (remote and remote.url.startswith(WEB_SCHEMES)):
                raise
            if path == b".":
                cause = "HTTP has no listings, and this server has no index page for the root; name each file"
                raise OSError(errno.EOPNOTSUPP, f"{call}: {cause}", self._root) from None
            self._list(call, b".")  # Only a server with index pages can tell that a folder is missing.
            raise
        return Listing(_split(names), set(_split(folders)), None if remote else tuple(identity), is_link)

    def _list_if_folder(self, path: str) -> Listing | None:
        try:
            return self._list("glob", encode_within_limit(path or "."))
        except OSError as error:
            self._raise_unless_absent(error)
        return None

    def _exists(self, path: str) -> bool:
        try:
            name = encode_within_limit(path)
            if path.endswith("/"):
                return Info(*self._query("glob", "info", name)[:2]).is_dir
            return bool(self._query("glob", "exists", name))
        except OSError as error:
            self._raise_unless_absent(error)
        return False

    def _raise_unless_absent(self, error: OSError) -> None:
        if error.errno not in _ABSENT and (self._parts.settings.remote or error.errno not in _OUT_OF_REACH):
            raise error

    def _query(self, call: str, kind: str, path: bytes) -> Any:
        """Ask the server about a path, and raise its error as that of `call`."""
        parts, number, answer = self._parts, secrets.randbits(62), b""
        timeout_s = parts.settings.timeout_s
        # Each request to a remote has its own timeout, and a listing may take any number of them.
        deadline_s = math.inf if parts.settings.remote else time.monotonic() + timeout_s
        while True:
            try:
                length, page = parts.link.call("query", number, kind, path, len(answer))
            except OSError as error:
                if error.errno in _OF_THE_LINK:
                    raise OSError(error.errno, f"{call}: {error.strerror}", os.fsdecode(path)) from None
                raise parts.completions.to_exception(call, error.errno or errno.EIO, path) from None
            answer += page
            if length and len(answer) >= length:
                return messages.decode(answer, length, _SHAPES[kind])
            if not page and time.monotonic() > deadline_s:
                cause = "the file system did not answer within the mount's timeout"
                raise TimeoutError(errno.ETIMEDOUT, f"{call}: {cause}", os.fsdecode(path))


def _split(names: bytes) -> list[str]:
    return os.fsdecode(names).split("\0") if names else []


def _as_given(given: PathName, names: list[str]) -> list[Any]:
    """Return names as bytes if the caller gave bytes, as `os` does."""
    return [*map(os.fsencode, names)] if isinstance(os.fspath(given), bytes) else names
