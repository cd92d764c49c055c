"""A checkpoint's folder. notes/internals/formats.md describes it.

Each snapshot fills a new *generation*, which is a subfolder. It takes effect when the manifest that names it replaces
the old one.
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpufs.api.drafts import replacing
from rpc_server.wire.file_io import closing_fd, sync_folder, write_fully

VERSION = 1

_MANIFEST, _LOCK = "gpufs-checkpoint.json", "gpufs-checkpoint.lock"
_GENERATION = re.compile(r"gpufs-[0-9a-f]{16}")
_FILE = re.compile(r"[\w-]+\.(npy|pt)")


class Record(NamedTuple):
    """What one rank saved."""

    outline: dict[str, str]  # The kind, or the dtype and shape, of each thing. A restore's must be the same.
    arrays: dict[str, str]  # The file of each writable array.
    state: str  # The file of all else, which is named by its SHA-256.


class Manifest(NamedTuple):
    generation: str
    ranks: list[Record]


@contextlib.contextmanager
def locked(folder: Path, *, to_write: bool) -> Iterator[None]:
    """Keep other snapshots out of a folder, and restores too if `to_write`. Raise EBUSY if one is under way."""
    with contextlib.ExitStack() as stack:
        flags, kind = (os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX) if to_write else (os.O_RDONLY, fcntl.LOCK_SH)
        if to_write or (folder / _LOCK).exists():  # A copy of a checkpoint may lack it.
            fd = stack.enter_context(closing_fd(os.open(folder / _LOCK, flags, 0o666)))
            try:
                fcntl.flock(fd, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                cause = "another snapshot or restore is using this folder; give each job a folder of its own"
                raise OSError(errno.EBUSY, cause, str(folder)) from None
            stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # A close would leave it with any forked child.
        yield


def create(folder: Path) -> None:
    """Make a folder and its parents, durably, unless it is there."""
    if not folder.is_dir():
        create(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def read(folder: Path) -> Manifest:
    path = folder / _MANIFEST
    try:
        found = json.loads(path.read_bytes())
        if (version := found["version"]) == VERSION:
            return _checked(found)
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "there is no checkpoint in this folder", str(folder)) from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is damaged: {error!r}") from None
    raise ValueError(f"{str(path)!r} is of version {version!r}, and this gpufs reads {VERSION}; upgrade it")


def _checked(found: Any) -> Manifest:
    ranks = [Record(dict(each["outline"]), dict(each["arrays"]), each["state"]) for each in found["ranks"]]
    files = [name for each in ranks for name in (each.state, *each.arrays.values())]
    if not (files and _GENERATION.fullmatch(found["generation"]) and all(map(_FILE.fullmatch, files))):
        raise ValueError("its files are not those of a checkpoint")
    return Manifest(found["generation"], ranks)


def begin(folder: Path) -> str:
    """Make a new generation in a locked folder, and return its name."""
    tidy(folder)
    generation = f"gpufs-{secrets.token_hex(8)}"
    (folder / generation).mkdir()
    sync_folder(folder)
    return generation


def commit(folder: Path, manifest: Manifest) -> None:
    ranks = [record._asdict() for record in manifest.ranks]
    text = json.dumps({"version": VERSION, "generation": manifest.generation, "ranks": ranks}, indent=1)
    with replacing(folder / _MANIFEST) as fd:
        write_fully(fd, f"{text}\n".encode(), 0)


def tidy(folder: Path) -> None:
    """Remove every generation of a locked folder but the manifest's."""
    current = read(folder).generation if (folder / _MANIFEST).exists() else None
    sync_folder(folder)  # Or a power cut might bring back a manifest whose generation is gone.
    for name in filter(_GENERATION.fullmatch, os.listdir(folder)):
        if name != current:
            shutil.rmtree(folder / name, ignore_errors=True)
