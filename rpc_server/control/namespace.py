"""The names that a mount sees: the store's, and those of its own scratch files.

A scratch file has no name on the host, so nothing is left of it however the mount ends. Its name here is filed under
its folder's identity, so it moves with the folder. It hides a file that another program later makes under that name.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator, Sequence

from rpc_server.control.inodes import Check, Inodes
from rpc_server.control.listings import Folder, Listings
from rpc_server.control.queries import Queries
from rpc_server.control.renames import RenamedFolders
from rpc_server.stores.choice import Stores
from rpc_server.wire.file_io import os_error
from rpc_server.wire.names import NameTable, after_rename
from rpc_server.wire.protocol import ACCESS_MASK, O_CREAT, O_EXCL, O_NOSYNC, O_RDWR, OPEN_FLAGS, Extent

_Place = tuple[int, int, bytes]  # A folder's device and `ino`, and a name in it.


class Namespace:
    def __init__(self, stores: Stores, inodes: Inodes, names: NameTable, readonly: bool) -> None:
        self._stores = stores
        self._store = stores.base
        self._inodes = inodes
        self._names = names
        self._readonly = readonly
        self._lock = threading.Lock()
        self.renaming = threading.Lock()  # See `Files`. It is taken after `_lock`.
        self._scratch: dict[_Place, int] = {}
        self._listings = Listings(stores.base, self._scratch_in, self.is_listed)
        self.queries = Queries(stores.base)
        self._renamed = RenamedFolders(stores.base)

    def open(self, path: bytes, flags: int) -> Check:
        if flags & ~OPEN_FLAGS or flags & ACCESS_MASK == ACCESS_MASK:
            raise os_error(errno.EINVAL)
        if flags & (ACCESS_MASK | O_CREAT):
            self._check_writable()
        if path.startswith(b"/"):
            return self._inodes.adopt(*self._stores.composites.open(path, flags), path, flags)
        if self._scratch or flags & O_NOSYNC:  # Or else it need not wait for a rename.
            with self._lock:
                if (scratch := self._find_scratch(path)) is not None:
                    if flags & O_CREAT and flags & O_EXCL:
                        raise os_error(errno.EEXIST)
                    return self._inodes.reference_scratch(self._scratch[scratch])
                if flags & O_NOSYNC:
                    return self._make_scratch(path, flags)
        if flags & O_CREAT and self._inodes.is_full and not self._exists(path):
            raise os_error(errno.EMFILE)  # Before the file is made.
        check = self._stores.open(path, flags, lambda store, fd: self._inodes.adopt(store, fd, path, flags))
        if self._stores.composites.is_used:
            self._stores.composites.doubt(self._names.get(check.inode & Extent.INODE_MASK).ino)
        return check

    def find(self, path: bytes) -> Sequence[int]:
        """The inodes that an invalidation of a path concerns.

        A file has one for each sidecar that it was opened with, and for none. Then come the composites that it is a
        shard of, which will look at it again.
        """
        if (index := self._scratch_at(path)) is not None:
            return [index]
        try:
            stamp = self._stores.stamp_of_path(path)
        except IsADirectoryError:
            if composites := self._composites_with(self._store.stamp_of_folder(path).ino):
                return composites
            raise
        if self._stores.verifies:
            return [*self._inodes.with_ino(stamp.ino), *self._composites_with(stamp.ino)]
        return [*([] if (index := self._inodes.find(stamp)) is None else [index]), *self._composites_with(stamp.ino)]

    def _composites_with(self, ino: int) -> list[int]:
        found = map(self._inodes.find, set(self._stores.composites.doubt(ino)))
        return [index for index in found if index is not None]

    def unlink(self, path: bytes) -> Check | None:
        """Remove a name, and return the scratch file that lost it, if one did."""
        self._check_writable()
        with self._lock:
            if (scratch := self._find_scratch(path)) is not None:
                return self._drop_scratch(scratch)
        self._stores.check_may_rename_or_unlink(path)
        with self._removing(path):
            self._store.unlink(path)
        return None

    def rename(self, old: bytes, new: bytes) -> Check | None:
        """Rename a file or a folder, and return the scratch file that lost its name to it, if one did."""
        self._check_writable()
        with self._lock:
            moving, replaced = self._find_scratch(old), self._find_scratch(new)
            if moving is None:
                self._check_folder_may_replace(old, new, replaced)
                self._stores.check_may_rename_or_unlink(old)
                self._stores.check_may_rename_or_unlink(new)
                self._names.put_rename(old, new)
                with self._removing(new), self.renaming:
                    self._store.rename(old, new)
                    self._stores.composites.renamed(old, new)
                self._renamed.note(old, new)
                self._follow(old, new)
            elif moving == replaced:
                return None
            elif replaced is None and self._exists(new):
                raise os_error(errno.EEXIST)  # A file that lasts is not given up for one that does not.
            place = None if moving is None else self._place(new)
            dropped = None if replaced is None else self._drop_scratch(replaced)
            if moving is not None and place is not None:
                self._scratch[place] = self._scratch[moving]
                del self._scratch[moving]  # Last, so that an open never finds the table empty meanwhile.
                self._inodes.moved(self._scratch[place], new)
                for changed in (moving, place):
                    self._listings.note_scratch(changed[:2], changed[2])
            return dropped

    def mkdir(self, path: bytes) -> None:
        self._check_writable()
        with self._lock:
            if self._find_scratch(path.rstrip(b"/")) is not None:
                raise os_error(errno.EEXIST)
        self._store.mkdir(path)

    def name_at(self, path: bytes, index: int) -> bytes:
        """A folder's name with this index in the order of their bytes, scratch files' included; or b""."""
        return self._listings.name_at(path, index)

    def is_listed(self, path: bytes) -> bool:
        """Whether the name is taken, in the store or by a scratch file."""
        if self._store.is_readonly:  # Nothing is renamed, and a remote must not be waited for with the lock.
            return self._exists(path)
        with self._lock:
            return self._find_scratch(path) is not None or self._exists(path)

    def listing(self, path: bytes) -> tuple[bytes, bytes, Folder, bool]:
        """A folder's names and those of its folders, joined by NULs; its identity; and whether the path is a link."""
        if self._scratch_at(path) is not None or self._stores.is_volume(path):
            raise os_error(errno.ENOTDIR)
        folder = self._store.stamp_of_folder(path)[:2]
        scratch = set(self._scratch_in(folder))
        names = scratch.union(self._store.list(path)) - {b".", b".."}  # A bucket may have such keys.
        folders = self._store.folders_in(path) & names - scratch
        return b"\0".join(sorted(names)), b"\0".join(folders), folder, self._folder_named(path) is None

    def info(self, path: bytes) -> tuple[int, bool, Sequence[int]]:
        """A file's size on the host, whether it is a folder, and the inode that may have bytes to add, if any."""
        with self._lock:
            if (scratch := self._find_scratch(path)) is not None:
                return self._inodes.check(self._scratch[scratch]).size, False, [self._scratch[scratch]]
        try:
            stamp = self._stores.stamp_of_contents(path)
        except OSError as error:
            if error.errno == errno.EISDIR or (error.errno == errno.EINVAL and self._store.is_plain):  # Or a FIFO.
                return 0, error.errno == errno.EISDIR, []
            raise
        index = None if self._readonly else self._inodes.find(stamp)
        return stamp.size, False, [] if index is None else [index]

    def sync(self, inode: int) -> None:
        """Make a file durable, with its name, and the mount's renames so far."""
        self._inodes.sync(inode, self._renamed.sync)

    def close(self) -> None:
        self.queries.close()
        self._listings.close()

    @contextlib.contextmanager
    def _removing(self, path: bytes) -> Iterator[None]:
        """Tell the inodes of any file that the block removes, or they would fill with files that are gone."""
        stamp = None
        with contextlib.suppress(OSError):
            stamp = self._store.stamp_of_path(path, False)
        yield
        if stamp:
            self._inodes.removed(stamp)

    def _scratch_at(self, path: bytes) -> int | None:
        with self._lock:
            return None if (place := self._find_scratch(path)) is None else self._scratch[place]

    def _scratch_in(self, folder: Folder) -> list[bytes]:
        with self._lock:
            return [place[2] for place in self._scratch if place[:2] == folder]

    def _exists(self, path: bytes) -> bool:
        """Whether the name is taken, if only by a dangling link."""
        try:
            self._store.stamp_of_path(path, False)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EISDIR, errno.EINVAL):
                raise
            return error.errno != errno.ENOENT
        return True

    def _folder_named(self, path: bytes) -> Folder | None:
        """The device and `ino` of the folder that has this name. A link to a folder is none."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self._store.stamp_of_folder(path, False)[:2]
        return None

    def _check_writable(self) -> None:
        if self._readonly:
            raise os_error(errno.EROFS)

    def _check_folder_may_replace(self, old: bytes, new: bytes, replaced: _Place | None) -> None:
        """Raise if a folder would replace a scratch file, or one's folder. The store knows of neither."""
        if not self._scratch or (folder := self._folder_named(old)) is None:
            return
        if replaced is not None:
            raise os_error(errno.ENOTDIR)
        target = self._folder_named(new)
        if target != folder and any(place[:2] == target for place in self._scratch):
            raise os_error(errno.ENOTEMPTY)

    def _place(self, path: bytes) -> _Place:
        folder, name = os.path.split(path)
        if not name:
            raise os_error(errno.EISDIR if folder else errno.ENOENT)
        return *self._store.stamp_of_folder(folder or b".")[:2], name

    def _find_scratch(self, path: bytes) -> _Place | None:
        if self._scratch:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):  # For the store to say.
                if (place := self._place(path)) in self._scratch:
                    return place
        return None

    def _make_scratch(self, path: bytes, flags: int) -> Check:
        if self._exists(path):
            raise os_error(errno.EEXIST)
        if not flags & O_CREAT:
            raise os_error(errno.ENOENT)
        place, fd = self._place(path), self._store.open_nameless(os.path.dirname(path))
        check = self._inodes.adopt(self._store, fd, path, O_RDWR | O_NOSYNC)
        self._scratch[place] = check.inode & Extent.INODE_MASK
        self._listings.note_scratch(place[:2], place[2])
        return check

    def _drop_scratch(self, place: _Place) -> Check:
        check = self._inodes.reference_scratch(self._scratch[place], unnamed=True)
        del self._scratch[place]
        self._listings.note_scratch(place[:2], place[2])
        return check

    def _follow(self, old: bytes, new: bytes) -> None:
        """Keep the inodes' paths true, for error messages and for a later server."""
        try:
            if (index := self._inodes.find(self._stores.stamp_of_path(new))) is not None:
                self._inodes.moved(index, new)
        except IsADirectoryError:
            for index, path in self._inodes.held_paths().items():
                if moved := after_rename(path, old, new):
                    self._inodes.moved(index, moved)
        except OSError:
            pass  # What moved is nothing that can be open, such as a dangling link.
