"""The mount, as users see it."""

import contextlib
import dataclasses
import inspect
import logging
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from gpufs.api import placing
from gpufs.api.array import Array
from gpufs.api.closing import Closing, while_open
from gpufs.api.devices import choose_device, fields_for_gpu, find_server, plain_device
from gpufs.api.file import File
from gpufs.api.launch import Launch
from gpufs.api.mounted import Mounted
from gpufs.api.names import Info, Names
from gpufs.api.opening import ArrayOpening, Opening
from gpufs.api.paths import PathName, encode_within_limit
from gpufs.api.remote import MOST_WORKERS, for_url, pickled
from gpufs.api.shards import shards_in
from gpufs.api.sources import Member, list_arrays
from gpufs.api.tracing import traced
from gpufs.cuda.gpu import Gpu
from gpufs.device.codes import Service
from gpufs.device.layout import Fs, State
from gpufs.device.warp.linkage import FS_TYPE
from gpufs.host.errors import to_exception
from gpufs.host.flush import flush_all
from gpufs.host.parts import Parts, assemble
from gpufs.host.settings import MIN_PAGES, check_settings, default_workers
from gpufs.host.stats import Stats, read_stats
from gpufs.units import format_size, parse_size
from rpc_server.formats.detect import check_arguments
from rpc_server.wire.remote import is_url, redacted

_SIZE_OPTIONS = "cache_size", "page_size", "host_cache_size", "block_size"
_URL_OPTIONS = "storage_options", "block_size", "connections"

_log = logging.getLogger("gpufs")


@traced
def mount(
    root: PathName = ".",
    *,
    cache_size: int | str | None = None,
    page_size: int | str = 4096,
    readonly: bool = False,
    device: Any = None,
    server: PathName | None = None,
    workers: int | None = None,
    timeout: float = 30.0,
    max_open: int = 16384,
    direct_io: bool = False,
    verify: bool | str = "if-protected",
    storage_options: Mapping[str, Any] | None = None,
    host_cache_size: int | str | None = None,
    block_size: int | str | None = None,
    connections: int | None = None,
) -> "Mount":
    """Let kernels use the files under a folder. Use the result in a `with`, and pass it to kernels as `fs`.

    Args:
        root: The folder that paths are relative to; `~` is expanded. With `server`, "." is the server's root, and any
            other folder must be inside that. A URL, such as "s3://bucket/prefix" or "https://host/folder", is mounted
            read-only.
        cache_size: GPU memory for the cache, in bytes or as text such as "4GiB". Default: a quarter of what is free.
        page_size: The unit of caching for files, a power of two from 512 bytes to 2 MiB.
        readonly: Refuse every change to a file.
        device: A GPU's number, "cuda:0", "cuda" for the current GPU, a `torch.device`, or "sim". By default the current
            GPU, or the simulator where there is none.
        server: The address of a running `gpufs serve`. By default the mount starts a server of its own.
        workers: The server's threads for its file data. By default two fewer than the usable CPUs, and at most 16.
        timeout: The seconds that a call waits for the server before it fails the mount.
        max_open: The descriptors that may be open at once.
        direct_io: Read past the host's page cache, where the file system allows it.
        verify: By default, check on the GPU each block of a volume, or of a file that `gpufs protect` gave a sidecar,
            and refuse to change such a file. True also refuses to open any other file just for reading. False ignores
            sidecars.
        storage_options: For a URL: what fsspec is to be given, such as credentials or an endpoint.
        host_cache_size: The host's memory for decoded chunks, and as much again for a URL's blocks. Default: 1 GiB.
        block_size: For a URL: the least that a request fetches. Default: 512 KiB.
        connections: For a URL: the most requests for data that are in flight. Default: 32.
    """
    options = {name: value for name, value in locals().items() if name != "root"}
    folder = root = os.path.expanduser(os.fsdecode(root))
    is_remote = is_url(folder)
    if is_remote and server is not None:
        raise ValueError("a shared server serves a folder; mount a URL without server=")
    for name in _URL_OPTIONS:
        if options[name] is not None and not is_remote:
            raise ValueError(f'{name} is for a root that is a URL, such as "s3://bucket/prefix", not for a folder')
    backend, start_server = choose_device(device, can_replay=server is None and not is_remote)
    if cache_size is None:
        cache_size = max(backend.default_cache_bytes(), MIN_PAGES * parse_size("page_size", page_size))
    if workers is None:
        workers = min(default_workers(), MOST_WORKERS) if is_remote else default_workers()
    settings = check_settings(cache_size, page_size, readonly, workers, timeout, max_open, direct_io, verify)
    if host_cache_size is not None:
        settings = dataclasses.replace(settings, host_cache_bytes=parse_size("host_cache_size", host_cache_size))
        if settings.host_cache_bytes < 0:
            raise ValueError(f"host_cache_size is a number of bytes, and cannot be {host_cache_size}")
    if is_remote:
        settings = for_url(folder, settings, storage_options, host_cache_size, block_size, connections)
    elif server is not None:
        folder, settings, start_server = find_server(server, folder, settings)
    return Mount(folder, assemble(folder, settings, backend, start_server), root, options)


class MountSettings:
    """The arguments of `gpufs.mount`. They can be pickled and compared; making them mounts nothing.

    A pickle of them holds any credentials in `storage_options`. Their `repr` does not.
    """

    __module__ = "gpufs"  # Its pickles name the public package.

    def __init__(self, root: PathName = ".", **options: Any) -> None:
        known = inspect.signature(mount).parameters
        if unknown := options.keys() - known.keys():
            raise TypeError(f"gpufs.mount has no argument {min(unknown)!r}; it has {', '.join(known)}")
        root = os.path.expanduser(os.fsdecode(root))
        is_servers_root = root == "." and options.get("server") is not None
        self._root = root if is_url(root) or is_servers_root else os.path.abspath(root)
        options["device"] = plain_device(options.get("device"))
        self._pickled = pickled({name: options[name] for name in known if options.get(name) is not None})

    @property
    def root(self) -> str:
        """An absolute path, or the URL without any credentials."""
        return redacted(self._root) if is_url(self._root) else self._root

    @property
    def _options(self) -> dict[str, Any]:
        """A new copy of the options each time, so that no one can change a value that is a key of `worker_mount`."""
        options: dict[str, Any] = pickle.loads(self._pickled)
        return options

    @property
    def _meaning(self) -> dict[str, Any]:
        """Every option, with its default filled in and in one spelling."""
        options = {name: known.default for name, known in inspect.signature(mount).parameters.items()} | self._options
        for name in _SIZE_OPTIONS:
            with contextlib.suppress(TypeError, ValueError):  # It is None, or the mount will refuse it.
                options[name] = parse_size(name, options[name])
        if isinstance(options["server"], bytes | os.PathLike):
            options["server"] = os.fsdecode(options["server"])
        return options

    def mount(self, **changes: Any) -> "Mount":
        """`gpufs.mount` with these settings, but for any that are given here."""
        return mount(self._root, **self._options | changes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MountSettings):
            return NotImplemented
        return self._root == other._root and (self._pickled == other._pickled or self._meaning == other._meaning)

    def __hash__(self) -> int:
        return hash(self._root)

    def __repr__(self) -> str:
        shown = (f" {name}={'***' if name == 'storage_options' else repr(v)}" for name, v in self._options.items())
        return f"<gpufs.MountSettings {self.root!r}{''.join(shown)}>"


class Mount(Closing):
    """A folder's files as kernels see them, made by `gpufs.mount`. Any thread may use it; a forked child may not."""

    _numba_type_ = FS_TYPE

    def __init__(self, root: str, parts: Parts, given_root: str = "", options: Mapping[str, Any] | None = None) -> None:
        remote = parts.settings.remote
        self._root = redacted(root) if remote else os.path.abspath(root)
        is_as_given = remote or (given_root == "." and parts.settings.server is not None)
        self._given = (given_root or root) if is_as_given else self._root, options or {}
        self._parts = parts
        self._names = Names(self._root, parts)
        self._mounted = Mounted(self, self._root, parts)
        self._lifetime = self._mounted.lifetime
        _log.info("mounted %r with %d workers in server %d", self, parts.settings.geometry.workers, self.server_pid)

    @property
    def root(self) -> str:
        """An absolute path, or the URL without any credentials."""
        return self._root

    @property
    def settings(self) -> MountSettings:
        """The arguments that it was mounted with, for another process to mount the same."""
        return MountSettings(self._given[0], **self._given[1])

    @property
    def device(self) -> int | str:
        """The GPU's number, or "sim"."""
        return self._parts.backend.number if isinstance(self._parts.backend, Gpu) else "sim"

    @property
    def cache_size(self) -> int:
        return self._parts.settings.cache_bytes

    @property
    def page_size(self) -> int:
        return self._parts.settings.page_bytes

    @property
    def readonly(self) -> bool:
        return self._parts.settings.readonly

    @property
    def closed(self) -> bool:
        return self._lifetime.is_closed

    @property
    def server_pid(self) -> int:
        self._lifetime.check()
        return self._parts.link.server.pid

    @traced
    def launch(
        self,
        kernel: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: Any,
        stream: Any = None,
        shared_mem: int = 0,
        wait: bool = True,
        check: bool = True,
    ) -> None:
        """Run a `@cuda.jit` kernel or a `RawKernel` on the mount's device, and raise what its calls remembered.

        NumPy arrays are copied to the GPU and back, so a launch with one always waits. Ctrl-C during the wait fails
        the kernel's calls with ECANCELED and leaves the mount usable.

        The arguments may hold other mounts on the same device, and their arrays. The launch is then a call on each. If
        several have an error, it raises this mount's or else the first argument's, with the others as its notes.

        Args:
            block: Threads in a block; a multiple of 32 in all.
            stream: Numba's, CuPy's or PyTorch's, or an integer handle. By default CUDA's default stream.
            shared_mem: Bytes of dynamic shared memory.
            wait: If false, return once the kernel is queued. Its arrays must then stay alive until it ends.
            check: If false, leave errors for a later `launch` or `synchronize`.
        """
        Launch(kernel, grid, block, args, stream, shared_mem, wait, check).run_on(self)

    @traced
    @while_open
    def synchronize(self) -> None:
        """Wait for every kernel on the GPU, and raise the first error that this mount's calls remembered."""
        self._parts.calls.wait()
        self._parts.open_files.release_dropped()
        if error := self._parts.completions.take_remembered():
            raise error
        self._parts.background.raise_unseen()

    @traced
    @while_open
    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """Return a new array whose elements are not set: CuPy's on the mount's GPU, or NumPy's on the simulator.

        Args:
            dtype: As for `array`. CuPy has no 8-bit floats, so on a GPU those are uint8, as in a gather's result.
        """
        return placing.empty(self._parts.backend, shape, dtype)

    @traced
    @while_open
    def asarray(self, x: Any) -> Any:
        """Return an array, a tensor or a list as the kind of array that `empty` gives.

        One that is on the mount's device already shares its memory, unless it is read-only. One on the host comes out
        in C order, so the simulator copies any other.
        """
        return placing.asarray(self._parts.backend, x)

    @traced
    @while_open
    def open(self, path: PathName, mode: str = "r", *, flags: int = 0, pin: bool = False) -> File:
        """Open a file for kernels to use by its `fd`.

        Args:
            mode: As for Python's `open`: "r", "r+", "w", "w+", "x" or "x+". The "w" modes empty the file.
            flags: More flags, such as `O_NOCACHE` or `O_NOSYNC`.
            pin: Hold the file in host memory, where warps read it with no server. It needs mode "r".
        """
        return Opening(self, self._parts, self._lifetime, mode, pin).file(self._names.relative(path), flags)

    @traced
    @while_open
    def array(
        self,
        path: PathName | Iterable[PathName | tuple[PathName, str | None]],
        name: str | None = None,
        *,
        mode: str = "r",
        dtype: Any = None,
        shape: Any = None,
        offset: int = 0,
        cache: bool = True,
        pin: bool = False,
        format: str | None = None,
        reserve: int | str = 0,
    ) -> Array:
        """Open the rows of a file: .npy, .npz, safetensors, torch.save, HDF5, Arrow, Parquet, Zarr, GGUF, raw and more.

        Args:
            path: Or a list of paths, or of (path, name) pairs, for one array of their rows in that order.
            name: Which array, if the file holds several. `arrays` lists them.
            mode: "r" or "r+"; or "w+" or "x+" to make a file of zeros, which needs `dtype` and `shape`.
            dtype: Of a raw file's elements. A header must agree with it, and with `shape`.
            shape: Of a raw file; -1 for the rows takes all that it holds. With a list it starts with -1.
            offset: The byte at which the rows begin. If it is not 0, the file is read as raw.
            cache: If false, each row moves straight from or to the server, and takes no room in the GPU's cache.
            pin: Hold the array's bytes in host memory, so that the rows which are not cached need no server. It needs
                mode "r".
            format: Such as "raw" or "npy", in place of what the file's name and first bytes suggest.
            reserve: Bytes of `cache_size`, or text such as "2GiB", that other files and arrays cannot take from this
                one while it is open. Past seven eighths of the cache in all, the open gives ENOMEM.
        """
        opening = ArrayOpening(self, self._parts, self._lifetime, mode, pin, cache, reserve)
        wanted = check_arguments(name=name, dtype=dtype, shape=shape, offset=offset, format=format)
        if isinstance(path, str | bytes | os.PathLike) or not isinstance(path, Iterable):
            return opening.array(encode_within_limit(self._names.relative(path)), wanted)
        return opening.sharded(shards_in(path, name, self._names.relative), wanted)

    @traced
    @while_open
    def arrays(self, path: PathName) -> dict[str | None, Member]:
        """Return the dtype and shape of each array that `array` can open in a file. A lone one is under None."""
        return list_arrays(self, os.fsdecode(encode_within_limit(self._names.relative(path))))

    @traced
    @while_open
    def listdir(self, path: PathName = ".") -> list[Any]:
        """Return the sorted names in a folder, with those of this mount's scratch files."""
        return self._names.listdir(path)

    @traced
    @while_open
    def glob(self, pattern: PathName) -> list[Any]:
        """Return the paths that match a pattern, in natural order: "part-2" comes before "part-10".

        The pattern is as for `glob.glob`, and `**` matches folders at any depth.
        """
        return self._names.glob(pattern)

    @traced
    @while_open
    def info(self, path: PathName) -> Info:
        """Return `(size, is_dir)`. The size counts this mount's unwritten bytes. It waits for no kernel."""
        return self._names.info(path)

    @traced
    @while_open
    def mkdir(self, path: PathName) -> None:
        """Make a folder, as `os.mkdir` does."""
        self._names.mkdir(path)

    @traced
    @while_open
    def rename(self, old: PathName, new: PathName) -> None:
        """Rename a file or a folder, as `os.rename` does. What is open stays open."""
        self._names.rename(old, new)

    @traced
    @while_open
    def unlink(self, path: PathName) -> None:
        """Remove a file's name, as `os.unlink` does. What is open stays open."""
        self._names.unlink(path)

    @traced
    @while_open
    def flush(self) -> None:
        """Wait for the GPU, then write every dirty byte back, or raise OSError and keep those that could not be.

        It does not sync, and leaves scratch files and remembered errors alone.
        """
        self._parts.calls.wait()
        flush_all(self._parts.calls)
        self._parts.background.raise_unseen()

    @while_open
    def stats(self) -> Stats:
        """The counters now. It does not wait for running kernels."""
        return read_stats(self._parts.tables, self._parts.link.shared)

    @traced
    @while_open
    def invalidate(self, path: PathName | None = None) -> None:
        """Forget the clean cached bytes of a file, or of all files, for the calls that begin after this.

        Those that are pinned are pinned anew, which waits for the GPU.
        """
        parts = self._parts
        if path is None:
            parts.composites.doubt_all()
            with parts.headers.changing(None):
                parts.calls.serve("invalidate", Service.INVALIDATE, 0, parts.tables[State.INODE_END])
                parts.pins.renew(None)  # Or the header would be read from the old pin.
            return
        name = encode_within_limit(self._names.relative(path))
        try:
            inodes = parts.link.call("find", name)
        except OSError as error:
            raise to_exception("invalidate", error.errno or 0, name) from None
        for inode in inodes:
            with parts.headers.changing(inode):
                parts.calls.serve("invalidate", Service.INVALIDATE, inode, inode + 1, name)
                parts.pins.renew(inode)

    @traced
    @while_open
    def recover(self) -> None:
        """Make the mount usable after a lost server or a timeout. Descriptors and dirty bytes stay.

        It waits for the GPU, and other threads' calls wait for it. Views that kernels left mapped end, and a
        remembered error is dropped.

        A private server is replaced if need be. For a shared one to go on, or a new one to come to its address, it
        waits up to the mount's timeout; if it then raises, nothing is lost, and it may be called again.
        """
        self._parts.background.drain()
        self._parts.recovery.recover()

    @traced
    def close(self, *, discard: bool = False) -> None:
        """Wait for the calls under way, flush, free everything, and raise any remembered error.

        It also runs when Python exits, and soon after the mount and all its files are dropped.

        If the flush fails, it raises and the mount stays open, so that nothing is lost: mend the cause and close
        again, or pass `discard=True` to give the unwritten bytes up.
        """
        self._mounted.close(discard)

    def __repr__(self) -> str:
        sizes = f"cache_size={format_size(self.cache_size)!r} page_size={self.page_size}"
        return f"<gpufs.Mount {self._root!r} device={self.device!r} {sizes}{' closed' if self.closed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a mount belongs to its process and cannot be pickled; send fs.settings, and mount that there")

    # A mount is a kernel argument. Numba takes it for the tuple that `_numba_type_` names; the simulator asks for it.

    def __len__(self) -> int:
        return len(Fs._fields)

    def __iter__(self) -> Iterator[int]:
        return iter(fields_for_gpu(self._parts, self, self._lifetime))

    def _device_view(self) -> Fs:
        self._lifetime.check()
        return self._parts.tables.fs

    def _cpp_words(self) -> tuple[int, ...]:
        return fields_for_gpu(self._parts, self, self._lifetime, may_be_kept=True)
