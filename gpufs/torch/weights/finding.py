"""Choosing the file that stands for a model's folder."""

import contextlib
import errno
import os
import posixpath
import re

from gpufs.api.mount import Mount
from gpufs.torch.weights.files import shown
from gpufs.torch.weights.shards import INDEX, SINGLE
from rpc_server.formats.layout import brief

_PICKLED = "pytorch_model.bin", "pytorch_model.bin.index.json"
_DIFFUSERS = [f"diffusion_pytorch_model.{kind}{end}" for kind in ("safetensors", "bin") for end in ("", ".index.json")]
_TRAINERS = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.(bin|pt|pth)")
_WEIGHTS = re.compile(r"[^.].*\.(safetensors|bin|pt|pth|pth\.tar|ckpt)(\.index(\.\w+)?\.json)?")
_SHARD = re.compile(r"-\d+-of-(?!0*1\.)\d+\.")  # Of several.


def find(fs: Mount, path: str) -> str:
    """Return the path itself if it is a file, or else that of the folder's weights or their index."""

    def inside(name: str) -> str:
        return posixpath.normpath(posixpath.join(path, name))

    for file in (path, inside(SINGLE), inside(INDEX)):
        if _is_file(fs, file):
            return file
    try:
        names = [name for name in fs.listdir(path.lstrip("/") or ".") if _WEIGHTS.fullmatch(name)]
    except OSError as error:  # Many web servers list no folders.
        if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP, errno.EACCES):
            raise
        if not (names := [name for name in _PICKLED if _is_file(fs, inside(name))]):
            if error.errno == errno.EACCES:
                raise
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), shown(fs, path)) from None
    return inside(_choose(names, shown(fs, path)))


def _is_file(fs: Mount, path: str) -> bool:
    # A bucket that may not be listed refuses every name that it lacks.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        return not fs.info(path.lstrip("/") or ".").is_dir
    return False


def _choose(names: list[str], folder: str) -> str:
    """Pick among the files of a folder that lacks the usual safetensors."""
    for name in filter(names.__contains__, _DIFFUSERS):  # Its variants, such as fp16, lie beside it.
        return name
    if any(name.endswith(".json") for name in names):
        names = [name for name in names if not _SHARD.search(name)]
    safe = [name for name in names if ".safetensors" in name]
    usual = [name for name in _PICKLED if name in names][:1]
    if usual and usual[0].replace(".bin", ".safetensors") in safe:
        usual = []
    candidates = safe + usual or [name for name in names if not _TRAINERS.fullmatch(name)]
    if not candidates:
        raise FileNotFoundError(errno.ENOENT, "load: this folder has no .safetensors or torch.save model", folder)
    listed = ", ".join(brief(repr(name)) for name in candidates[:5]) + ", ..." * (len(candidates) > 5)
    if all(map(_SHARD.search, candidates)):
        raise ValueError(f"{folder!r} has shards but not their index: {listed}; fetch it too, or name one file")
    if len(candidates) > 1:
        raise ValueError(f"{folder!r} has several checkpoints: {listed}; name the file to load")
    return candidates[0]
