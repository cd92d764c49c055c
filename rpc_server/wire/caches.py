"""The compile cache, which keeps compiled code between runs.

An entry is a folder of files, with a manifest of their checksums. It appears whole, by a rename, and is checked before
use: one that is damaged counts as missing, so nothing needs a sync. Using an entry writes nothing and takes no lock.
"""

import atexit
import contextlib
import fcntl
import functools
import hashlib
import json
import os
import pickle
import shutil
import sys
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from numba.core import caching, event, serialize
from numba.core.compiler import CompileResult

from rpc_server.wire.text import printable

Files = dict[str, bytes]  # Contents by name.

_MANIFEST = "manifest.json"
_PICKLE = "code.pickle"


class NotKeptWarning(UserWarning):
    """The cache could not be written."""


def cache_root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("GPUFS_CACHE_DIR") or os.path.join(home, "gpufs")).absolute()


def cache_folder(kind: str, sources: Iterable[Path], *facts: object) -> Path:
    """A folder's path, named for everything that its contents depend on. The folder may not exist yet."""
    return cache_root() / _name(kind, sources, *facts)


def _name(kind: str, sources: Iterable[Path], *facts: object) -> str:
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted(sources):
        digest.update(hashlib.sha256(source.read_bytes()).digest())
    return f"{kind}-{digest.hexdigest()[:20]}"


def make_root() -> None:
    """Make the cache's own folder if it is missing. A new one is private, since what it holds is run."""
    cache_root().mkdir(0o700, parents=True, exist_ok=True)


def is_writable() -> bool:
    with contextlib.suppress(OSError):
        make_root()
    return os.access(cache_root(), os.W_OK | os.X_OK)


def ensure_entry(entry: Path, compile_files: Callable[[], Files]) -> Path:
    """Return a folder that holds the entry's files intact. Of processes that lack it, one compiles and the rest wait.

    That folder is `entry`, or where the cache cannot be written, one that lasts as long as this process.
    """
    if _read(entry) is not None:
        return entry
    with taking_turn(entry):
        if _read(entry) is not None:
            return entry
        files = compile_files()
        if _keep(entry, files):
            return entry
    try:
        spare = _spare_root(os.getpid()) / entry.name
        _write(spare, files)
    except OSError as error:
        places = f"neither in {printable(entry.parent)} nor in a temporary folder ({error.strerror})"
        advice = "set GPUFS_CACHE_DIR to a folder with room that you can write, and check `ulimit -f`"
        raise OSError(error.errno, f"gpufs can store compiled code {places}; {advice}") from None
    return spare


@contextlib.contextmanager
def taking_turn(entry: Path) -> Iterator[None]:
    """Wait for any other process that is making an entry. That only saves time, so go on where there are no locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            make_root()
            lock = stack.enter_context(entry.with_suffix(".lock").open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A close would leave it with any forked child.
        yield


def _manifest(files: Files) -> bytes:
    return json.dumps({name: zlib.crc32(contents) for name, contents in files.items()}).encode()


def _read(entry: Path) -> Files | None:
    """Return an entry's files, or None if any is missing, unreadable or not as it was written."""
    try:
        manifest = (entry / _MANIFEST).read_bytes()
        files = {name: (entry / name).read_bytes() for name in json.loads(manifest)}
    except (OSError, TypeError, ValueError):
        return None
    return files if files and _manifest(files) == manifest else None


def _write(entry: Path, files: Files) -> None:
    """Put an entry in place, unless another process has just done so. It replaces a damaged one."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=entry.parent, ignore_cleanup_errors=True) as folder:
        draft = Path(folder, "new")
        draft.mkdir()
        for name, contents in (files | {_MANIFEST: _manifest(files)}).items():
            (draft / name).write_bytes(contents)
        if os.path.lexists(entry) and _read(entry) is None:
            with contextlib.suppress(FileNotFoundError):
                entry.rename(Path(folder, "damaged"))
        try:
            draft.rename(entry)
        except OSError:
            if _read(entry) is None:
                raise


def _keep(entry: Path, files: Files) -> bool:
    """Write an entry to the cache and return True, or else warn."""
    try:
        make_root()
        _write(entry, files)
    except OSError as error:
        _warn_once(cache_root(), error.strerror)
        return False
    return True


@functools.cache
def _warn_once(root: Path, cause: str | None) -> None:
    warnings.warn(
        f"gpufs cannot keep compiled code in {printable(root)} ({cause}), so every run compiles what it lacks; "
        "set GPUFS_CACHE_DIR to a folder that you can write",
        NotKeptWarning,
        stacklevel=2,
    )


@functools.cache
def _spare_root(pid: int) -> Path:
    """Make a temporary folder that this process removes as it exits, and a forked child leaves alone."""
    root = Path(tempfile.mkdtemp(prefix="gpufs-"))
    atexit.register(lambda: shutil.rmtree(root, ignore_errors=True) if os.getpid() == pid else None)
    return root


class FunctionCache(caching.NullCache):
    """Keeps a function's machine code for Numba, with an entry in `folder` for each signature and kind of CPU.

    Numba's own cache trusts its files, must be writable to be read, and is tied to where the source is installed.
    """

    def __init__(self, folder: Path, function: Callable[..., Any]) -> None:
        self._folder, self._function = folder, function

    def has_overload(self, sig: Any, target_context: Any) -> bool:
        return _read(self._entry(sig, target_context.codegen())) is not None

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()  # This loads Numba's runtime, which the code may call.
        files = _read(self._entry(sig, target_context.codegen()))
        return files and CompileResult._rebuild(target_context, *pickle.loads(files[_PICKLE]))

    def save_overload(self, sig: Any, cres: Any) -> None:
        assert not cres.library.has_dynamic_globals, f"{self._function.__name__} holds an address of this process"
        _keep(self._entry(sig, cres.codegen), {_PICKLE: serialize.dumps(cres._reduce())})

    def _entry(self, signature: Any, codegen: Any) -> Path:
        function, code = self._function, self._function.__code__
        assert not function.__closure__, f"the name of an entry does not cover the closure of {function.__name__}"
        facts = function.__module__, code.co_firstlineno, signature, codegen.magic_tuple()
        return self._folder / _name(function.__name__, [Path(code.co_filename)], *facts)


class _Notice(event.Listener):
    is_given = False

    def on_start(self, _: event.Event) -> None:
        if not self.is_given and os.isatty(2):
            print("gpufs: compiling the server; this happens once", file=sys.stderr)
        self.is_given = True

    def on_end(self, _: event.Event) -> None:
        """Say nothing, since another function may follow."""


def compiling_elsewhere(function: Any) -> contextlib.AbstractContextManager[object]:
    """Tell Numba's listeners of a compile that other processes may do for this one."""
    details = {"dispatcher": function, "args": (), "return_type": None}
    return event.trigger_event("numba:compile", data=details)


def announcing_compiles() -> contextlib.AbstractContextManager[object]:
    """Tell a user at a terminal why the start is slow, if Numba finds something missing from its cache."""
    return event.install_listener("numba:compile", _Notice())
