"""Replacing the shards in a model's folder, so that it holds one whole checkpoint at every moment.

The new shards may need the very names of the old. So they are written under hidden names, and take effect with an index
that gives those. Each then gets its proper name as well, and a second index gives these. Readers prefer a lone
`model.safetensors` to an index, so such a file is the checkpoint until it is removed.
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpufs.api.drafts import keep_mode, replacing
from gpufs.torch.checkpoints.folders import create
from rpc_server.wire import sidecars
from rpc_server.wire.file_io import closing_fd, sync_folder, write_fully

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_LOCK = ".gpufs-saving"
_SHARD = re.compile(r"(\.gpufs-[0-9a-f]{16}-)?model-\d{5,}-of-\d{5,}\.safetensors")


def refuse_protected(path: Path) -> None:
    if os.path.exists(f"{path}{sidecars.SUFFIX}"):
        cause = f"save: a protected file is never changed; remove its {sidecars.SUFFIX} file first"
        raise OSError(errno.EPERM, cause, str(path))


@contextlib.contextmanager
def replacing_shards(
    folder: Path, keys: Sequence[Sequence[str]], total_bytes: int
) -> Iterator[tuple[list[Path], bool]]:
    """Yield an empty file for each list of tensors' names, and whether to sync them. After the block, commit them."""
    names = [f"model-{number:05}-of-{len(keys):05}.safetensors" for number in range(1, len(keys) + 1)]
    prefix = f".gpufs-{secrets.token_hex(8)}-"
    drafts = [folder / f"{prefix}{name}" for name in names]

    def sync() -> None:
        if syncs:
            sync_folder(folder)

    def write_index(prefix: str) -> None:
        places = {key: prefix + name for name, shard in zip(names, keys, strict=True) for key in shard}
        text = json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": places}, indent=2)
        sync()  # The names that it gives must be durable first.
        with replacing(folder / INDEX, syncs=syncs) as fd:
            keep_mode(fd, drafts[0])
            write_fully(fd, f"{text}\n".encode(), 0)

    create(folder)
    with _locked(folder):
        for name in (SINGLE, INDEX, *names, *filter(_SHARD.fullmatch, os.listdir(folder))):
            refuse_protected(folder / name)
        syncs = (folder / SINGLE).exists() or (folder / INDEX).exists()
        _remove_unused(folder, sync, hidden_only=True)
        try:
            for draft in drafts:
                with closing_fd(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)) as fd:
                    keep_mode(fd, folder / (SINGLE if (folder / SINGLE).exists() else INDEX), added=0o200)
            yield drafts, syncs
            write_index(prefix)
            (folder / SINGLE).unlink(missing_ok=True)
            for draft, name in zip(drafts, names, strict=True):
                _add_name(draft, folder / name)
            write_index("")
        except BaseException:
            with contextlib.suppress(OSError):
                _remove_unused(folder, sync, hidden_only=True)
            raise
        _remove_unused(folder, sync, hidden_only=False)
    sync()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other saves out. It locks a file, since NFS hides a folder's lock from other machines."""
    path = folder / _LOCK
    while True:
        with closing_fd(os.open(path, os.O_RDWR | os.O_CREAT, 0o666)) as fd, contextlib.ExitStack() as stack:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # A close would leave it with any forked child.
            except OSError as error:
                if error.errno == errno.EAGAIN:  # Any other means that this file system has no locks.
                    cause = "another save is using this folder; save from one rank"
                    raise OSError(errno.EBUSY, cause, str(folder)) from None
            if _is_named(fd, path):  # Or else its last holder has removed it.
                stack.callback(path.unlink, missing_ok=True)
                yield
                return


def _is_named(fd: int, path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(fd), path.stat())
    return False


def _add_name(draft: Path, path: Path) -> None:
    path.unlink(missing_ok=True)
    try:
        os.link(draft, path)
    except OSError:  # Mounted buckets and FAT have no hard links.
        with replacing(path) as fd, draft.open("rb") as source, open(fd, "wb", closefd=False) as target:
            keep_mode(fd, draft)
            shutil.copyfileobj(source, target)


def _remove_unused(folder: Path, sync: Callable[[], None], hidden_only: bool) -> None:
    """Remove the shards that the index does not name."""
    index = folder / INDEX
    used = set(re.findall(r'"([^"]+\.safetensors)"', index.read_text("latin-1"))) if index.exists() else ()
    for name in os.listdir(folder):
        if (match := _SHARD.fullmatch(name)) and name not in used and (match[1] or not hidden_only):
            sync()  # Or a power cut might bring back an index that names it.
            (folder / name).unlink()
