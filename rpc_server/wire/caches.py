"""Where compiled code is kept between runs."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

from numba.core import event


def cache_folder(kind: str, sources: Iterable[Path], *facts: object) -> Path:
    """A folder's path, named for everything that its contents depend on. The folder may not exist yet."""
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted(sources):
        digest.update(hashlib.sha256(source.read_bytes()).digest())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("GPUFS_CACHE_DIR") or os.path.join(home, "gpufs")
    return _usable(root) / f"{kind}-{digest.hexdigest()[:20]}"


@functools.cache
def _usable(root: str) -> Path:
    try:
        os.makedirs(root, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        warnings.warn(
            f"gpufs cannot keep compiled code in {root} ({error.strerror}), so every run compiles it again; "
            "set GPUFS_CACHE_DIR to a folder that you can write",
            stacklevel=2,
        )
        root = tempfile.mkdtemp(prefix="gpufs-")
        atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root).absolute()


class _Notice(event.Listener):
    is_given = False

    def on_start(self, _: event.Event) -> None:
        if not self.is_given and os.isatty(2):
            print("gpufs: compiling the server; this happens once", file=sys.stderr)
        self.is_given = True

    def on_end(self, _: event.Event) -> None:
        """Say nothing, since another function may follow."""


def announcing_compiles() -> contextlib.AbstractContextManager[object]:
    """Tell a user at a terminal why the start is slow, if Numba finds something missing from its cache."""
    return event.install_listener("numba:compile", _Notice())
