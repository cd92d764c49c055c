"""Find the files that `gpufs protect` and `gpufs verify` mean by a folder."""

import errno
import os
from dataclasses import dataclass, field

from rpc_server.stores.volume import MARKER
from rpc_server.wire.sidecars import SUFFIX


def is_volume(path: str) -> bool:
    return os.path.isfile(os.path.join(path, MARKER))


@dataclass
class Found:
    paths: list[str] = field(default_factory=list)  # Files and volumes, in order.
    passed_over: list[str] = field(default_factory=list)  # Folders.
    errors: list[OSError] = field(default_factory=list)


def files_in(top: str, with_lost: bool) -> Found:
    """Find the files at any depth. Links are followed, and each folder is entered once.

    Args:
        with_lost: Also name the files of which only a sidecar is left.
    """
    found, seen, members = Found(), {os.path.realpath(top)}, set[str]()
    for folder, folders, names in os.walk(top, onerror=found.errors.append, followlinks=True):
        if is_volume(folder):
            found.paths.append(folder)
            members.update(os.path.realpath(os.path.join(folder, name)) for name in names)
            folders.clear()
            continue
        # Other programs keep their state in these, as Git and Hugging Face's cache do, and a sidecar would break them.
        foreign = {name for name in folders if name.startswith(".") or (name == "refs" and "snapshots" in folders)}
        found.passed_over += [os.path.join(folder, name) for name in sorted(foreign)]
        ordered = sorted(set(folders) - foreign, key=lambda name: (os.path.islink(os.path.join(folder, name)), name))
        folders.clear()
        for name in ordered:
            if (real := os.path.realpath(os.path.join(folder, name))) not in seen:
                seen.add(real)
                folders.append(name)
        wanted = {name.removesuffix(SUFFIX) for name in names if with_lost or not name.endswith(SUFFIX)}
        paths = (os.path.join(folder, name) for name in sorted(wanted))
        found.paths += [path for path in paths if os.path.isfile(path) or not os.path.exists(path)]
    if members:
        found.paths = [path for path in found.paths if os.path.realpath(path) not in members]
    if not (found.paths or found.errors):
        found.errors.append(OSError(errno.ENOENT, "the folder holds no files", top))
    return found
