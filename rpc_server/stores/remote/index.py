"""The names in an archive, as they would be if it were unpacked."""

import contextlib
import posixpath
from collections import defaultdict
from typing import Generic, TypeVar

Member = TypeVar("Member")

_MOST_LINKS = 40


def normal(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")


class Index(Generic[Member]):
    """An archive's files, folders and symbolic links, by their normal names."""

    def __init__(self) -> None:
        self._members: dict[str, Member] = {}
        self._links: dict[str, str] = {}
        self._folders: defaultdict[str, set[str]] = defaultdict(set, {"": set()})

    def add(self, name: str, member: Member | None) -> None:
        """Add a file, or with None a folder."""
        name = normal(name)
        self._links.pop(name, None)
        if member:
            self._members[name] = member
        else:
            self._folders.setdefault(name, set())
        self._add_to_folders(name)

    def add_link(self, name: str, target: str) -> None:
        """Add a link. An absolute target starts at the archive's top."""
        self._links[normal(name)] = target
        self._add_to_folders(normal(name))

    def _add_to_folders(self, name: str) -> None:
        while name:
            name, child = posixpath.split(name)
            self._folders[name].add(child)

    def _resolve(self, name: str) -> str:
        """Follow the links in a name. One that leaves the archive, or goes round in a circle, leads nowhere."""
        found, rest, followed = "", name.split("/")[::-1], 0
        while rest:
            part = rest.pop()
            if followed > _MOST_LINKS or (part == ".." and not found):
                raise FileNotFoundError
            step = normal(f"{found}/{part}")
            if (target := self._links.get(step)) is None:
                found = step
            else:
                found, followed = "" if target.startswith("/") else found, followed + 1
                rest += target.split("/")[::-1]
        return found

    def member(self, name: str) -> Member:
        name = self._resolve(name)
        if name not in self._members:
            raise IsADirectoryError if name in self._folders else FileNotFoundError
        return self._members[name]

    def names(self, folder: str) -> set[str]:
        """Return a folder's names, with "/" after those of folders, and without the links that lead nowhere."""
        folder, names = self._resolve(folder), set()
        if folder not in self._folders:
            raise NotADirectoryError if folder in self._members else FileNotFoundError
        for name in self._folders[folder]:
            with contextlib.suppress(FileNotFoundError):
                path = posixpath.join(folder, name)
                path = self._resolve(path) if path in self._links else path
                if path in self._folders or path in self._members:
                    names.add(name + "/" * (path in self._folders))
        return names
