"""A mount's arguments as a value that can travel to another process."""

import inspect
import os
import pickle
from typing import TYPE_CHECKING, Any

from gpufs.api.paths import PathName
from gpufs.api.remote import pickled
from rpc_server.wire.remote import is_url, redacted

if TYPE_CHECKING:
    from gpufs.api.mount import Mount


class MountSettings:
    """The arguments of `gpufs.mount`. They can be pickled and compared; making them mounts nothing.

    A pickle of them holds any credentials in `storage_options`. Their `repr` does not.
    """

    def __init__(self, root: PathName = ".", **options: Any) -> None:
        from gpufs.api.mount import mount

        known = inspect.signature(mount).parameters
        if unknown := options.keys() - known.keys():
            raise TypeError(f"gpufs.mount has no argument {min(unknown)!r}; it has {', '.join(known)}")
        root = os.fsdecode(root)
        is_servers_root = root == "." and options.get("server") is not None
        self._root = root if is_url(root) or is_servers_root else os.path.abspath(root)
        self._pickled = pickled({name: options[name] for name in known if options.get(name) is not None})

    @property
    def root(self) -> str:
        """An absolute path, or the URL without any credentials."""
        return redacted(self._root) if is_url(self._root) else self._root

    @property
    def _options(self) -> dict[str, Any]:
        """A new copy each time, so that no one can change a value that is a key of `worker_mount`."""
        options: dict[str, Any] = pickle.loads(self._pickled)
        return options

    def mount(self, **changes: Any) -> "Mount":
        """`gpufs.mount` with these settings, but for any that are given here."""
        from gpufs.api.mount import mount

        return mount(self._root, **self._options | changes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MountSettings):
            return NotImplemented
        return self._root == other._root and (self._pickled == other._pickled or self._options == other._options)

    def __hash__(self) -> int:
        return hash(self._root)

    def __repr__(self) -> str:
        shown = (f" {name}={'***' if name == 'storage_options' else repr(v)}" for name, v in self._options.items())
        return f"<gpufs.MountSettings {self.root!r}{''.join(shown)}>"
