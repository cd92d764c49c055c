"""Find the paths that match a pattern, as Python's `glob.glob` does with `recursive=True`.

Unlike that, it ends soon among links that form a cycle. `**` never enters a folder that it is already inside. And once
it has followed a link, it follows another only to a folder that it has not yet seen.
"""

import errno
import fnmatch
import functools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

_WILDCARD = re.compile(r"[*?[]")
_DIGITS = re.compile(r"([0-9]+)")
_MOST_REMOTE_DEPTH = 32  # A remote hides its links, so only depth tells of a cycle. Linux follows 40 in one path.


class Listing(NamedTuple):
    names: list[str]
    folders: set[str]  # Those of the names that are folders, or links to folders.
    identity: tuple[int, int] | None  # None on a remote.
    is_link: bool


ListFolder = Callable[[str], Listing | None]  # None if the path is no folder.


def matches(pattern: str, list_folder: ListFolder, exists: Callable[[str], bool]) -> list[str]:
    """Return the paths that match a relative pattern, in natural order."""
    list_folder = functools.cache(list_folder)
    parts = re.split("/+", pattern)
    paths: Iterable[str] = [""]
    for place, part in enumerate(parts, 1):
        is_last = place == len(parts)
        if part == "**":
            paths = {found for path in paths for found in _below(path, list_folder, is_last)}
        elif _WILDCARD.search(part):
            paths = [found for path in paths for found in _matching(path, part, list_folder(path), is_last)]
        else:
            paths = [posixpath.join(path, part) for path in paths]
            paths = filter(exists, filter(None, paths)) if is_last else paths
    return sorted(filter(None, paths), key=_natural)


def _matching(path: str, part: str, listing: Listing | None, with_files: bool) -> list[str]:
    names = () if listing is None else listing.names if with_files else listing.folders
    shown = (name for name in names if part.startswith(".") or not name.startswith("."))
    return [posixpath.join(path, name) for name in fnmatch.filter(shown, part)]


def _below(top: str, list_folder: ListFolder, with_files: bool) -> Iterator[str]:
    """Yield a folder, and the folders at any depth under it, or all that is under it. Hidden names are left out."""
    seen: set[tuple[int, int] | None] = set()
    stack: list[tuple[str, tuple[object, ...], bool]] = [(top, (), False)]
    while stack:
        path, above, is_behind_link = stack.pop()
        listing = list_folder(path)
        if listing is None or (listing.identity and listing.identity in above):
            continue
        if is_behind_link and listing.is_link and listing.identity in seen:
            continue
        if listing.identity is None and len(above) > _MOST_REMOTE_DEPTH:
            raise OSError(errno.ELOOP, f"glob: the remote's folders are nested over {_MOST_REMOTE_DEPTH} deep", path)
        seen.add(listing.identity)
        if with_files:
            yield from [] if above else [posixpath.join(top, "")]
            yield from _matching(path, "*", listing, True)
        else:
            yield path
        state = (*above, listing.identity), is_behind_link or (listing.is_link and bool(above))
        stack += [(folder, *state) for folder in sorted(_matching(path, "*", listing, False), reverse=True)]


def _natural(path: str) -> tuple[list[list[object]], str]:
    """The key that sorts folder by folder, and runs of digits by their value."""

    def pieces(name: str) -> list[object]:
        split = enumerate(_DIGITS.split(name))
        return [(len(text.lstrip("0")), text.lstrip("0")) if place % 2 else text for place, text in split]

    return [pieces(name) for name in path.split("/")], path
