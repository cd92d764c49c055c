"""A mount's files and folders, as the formats read them in the mount's own process."""

import functools
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpufs.api.file import File
from gpufs.host.files.containers import read_header
from rpc_server.formats.detect import Container
from rpc_server.formats.source import Source


class Member(NamedTuple):
    """What `Mount.arrays` says of each array."""

    dtype: np.dtype
    shape: tuple[int, ...]


class FileSource(Source):
    """An open file, which is closed soon after its last reference has gone."""

    def __init__(self, file: File) -> None:
        self.file, self.path, self.size_bytes = file, file.name, file.size

    def read(self, offset: int, count: int) -> bytes:
        file = self.file
        return file._lifetime.run(read_header, file._calls, file._held.opened, offset, count)

    def open(self, path: str) -> Source:
        return open_source(self.file._mount, path)

    def names(self) -> NoReturn:
        raise NotADirectoryError(self.path)


class _Folder(Source):
    is_folder, size_bytes = True, 0

    def __init__(self, mount: Any, path: str) -> None:
        self._mount, self.path = mount, path

    def read(self, offset: int, count: int) -> NoReturn:
        raise IsADirectoryError(self.path)

    def open(self, path: str) -> Source:
        return open_source(self._mount, path)

    def names(self) -> list[str]:
        return list(self._mount.listdir(self.path))


def open_source(mount: Any, path: str) -> Source:
    try:
        return FileSource(mount.open(path))
    except IsADirectoryError:
        return _Folder(mount, path)


def list_arrays(mount: Any, path: str) -> dict[str | None, Member]:
    """Do what `Mount.arrays` says."""
    try:
        source = open_source(mount, path)
    except FileNotFoundError as absent:
        if not mount._parts.settings.remote:
            raise
        try:  # A remote has no folders, but the names in one may be there.
            return _members(Container(_Folder(mount, path)))
        except IsADirectoryError:
            raise absent from None
    if not isinstance(source, FileSource):
        return _members(Container(source))
    containers, open_other = mount._parts.headers.containers, functools.partial(open_source, mount)
    with source.file as file, containers.of(file._held.opened, source.size_bytes, open_other) as container:
        return _members(container)


def _members(container: Container) -> dict[str | None, Member]:
    return {name: Member(*found) for name, found in container.arrays().items()}
