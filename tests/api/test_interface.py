"""The names, argument order and defaults that users' programs rely on. More may be added, but these stay."""

import dataclasses
import inspect
import operator
import pickle

import numpy as np
import pytest

import gpufs


def released_mount(
    root=".",
    *,
    cache_size=None,
    page_size=4096,
    readonly=False,
    device=None,
    server=None,
    workers=None,
    timeout=30.0,
    max_open=16384,
    direct_io=False,
    verify="if-protected",
    storage_options=None,
    host_cache_size=None,
    block_size=None,
    connections=None,
): ...


def array(
    self, path, name=None, *, mode="r", dtype=None, shape=None, offset=0, cache=True, pin=False, format=None, reserve=0
): ...


# What follows a `*` is given by name, so its order is free.
SIGNATURES = {
    "gopen": lambda fs, path, flags: ...,
    "gclose": lambda fs, fd: ...,
    "gread": lambda fs, fd, buf, offset: ...,
    "gwrite": lambda fs, fd, buf, offset: ...,
    "gappend": lambda fs, fd, buf: ...,
    "gmmap": lambda fs, fd, offset, nbytes, prot=gpufs.PROT_READ, dtype=np.uint8: ...,
    "gmsync": lambda fs, view: ...,
    "gmunmap": lambda fs, view: ...,
    "gfsync": lambda fs, fd: ...,
    "gfsize": lambda fs, fd: ...,
    "gftruncate": lambda fs, fd, size: ...,
    "gunlink": lambda fs, path: ...,
    "grename": lambda fs, old, new: ...,
    "gmkdir": lambda fs, path: ...,
    "glistdir": lambda fs, path, index, buf: ...,
    "ggather": lambda fs, fd, buf, offset: ...,
    "gscatter": lambda fs, fd, buf, offset: ...,
    "gread_row": lambda fs, a, i, buf: ...,
    "gwrite_row": lambda fs, a, i, buf: ...,
    "gappend_lane": lambda fs, fd, buf: ...,
    "gprefetch": lambda fs, fd, offset, nbytes: ...,
    "mount": released_mount,
    "worker_mount": lambda settings: ...,
    "MountSettings": lambda root=".", **options: ...,
    "MountSettings.mount": lambda self, **changes: ...,
    "RawKernel": lambda code, name, options=(), backend="nvrtc", *, enable_cooperative_groups=False: ...,
    "RawKernel.__call__": lambda self, grid, block, args, *, shared_mem=0, stream=None: ...,
    "RawKernel.compile": lambda self, log_stream=None: ...,
    "RawModule": (
        lambda code, *, options=(), backend="nvrtc", enable_cooperative_groups=False, name_expressions=None: ...
    ),
    "RawModule.compile": lambda self, log_stream=None: ...,
    "RawModule.get_function": lambda self, name: ...,
    "RawModule.get_global": lambda self, name: ...,
    "integrity.check": lambda data, format, *, tuples=None, stream=None: ...,
    "integrity.insert": lambda data, format, *, out=None, tuples=None, stream=None: ...,
    "integrity.strip": lambda data, format, *, out, tuples=None, stream=None: ...,
    "integrity.update": lambda data, format, new_format, *, out=None, tuples=None, out_tuples=None, stream=None: ...,
    **{f"integrity.{name}": lambda data, seed=0, *, stream=None: ... for name in ("crc16", "crc32c", "crc64")},
    "integrity.Format": (
        lambda block_size=4096, guard="crc32c", *, type=1, app_tag=0, app_mask=0xFFFF, ref_tag=0, escapes=True: ...
    ),
    "integrity.IntegrityError": lambda block, field, expected, actual: ...,
    "Mount.close": lambda self, *, discard=False: ...,
    **{f"Mount.{name}": lambda self: ... for name in ("synchronize", "flush", "stats", "recover")},
    **{f"{kind}.{name}": lambda self: ... for kind in ("File", "Array") for name in ("fsync", "close")},
    "Future.get": lambda self: ...,
    "get_include": lambda: ...,
    "get_libraries": lambda arch=None: ...,
    "to_cpp": lambda value: ...,
    "check": lambda kernel, *arguments, arch="sm_90": ...,
    "paths": lambda names: ...,
    "Mount.launch": lambda self, kernel, grid, block, *args, stream=None, shared_mem=0, wait=True, check=True: ...,
    "Mount.invalidate": lambda self, path=None: ...,
    "Mount.open": lambda self, path, mode="r", *, flags=0, pin=False: ...,
    "Mount.array": array,
    "Mount.listdir": lambda self, path=".": ...,
    **{f"Mount.{name}": lambda self, path: ... for name in ("mkdir", "unlink", "info", "arrays")},
    "Mount.rename": lambda self, old, new: ...,
    "Mount.glob": lambda self, pattern: ...,
    "Array.windows": lambda self, starts, length, out=None, *, stream=None: ...,
    "Array.slices": lambda self, starts, stops, *, stream=None: ...,
    "File.read": lambda self, array, offset=0, *, stream=None: ...,
    "File.write": lambda self, array, offset=0, *, stream=None: ...,
    "File.pread": lambda self, array, offset=0, *, stream=None: ...,
    "File.pwrite": lambda self, array, offset=0, *, stream=None: ...,
    "Array.gather": lambda self, ids, out=None, *, stream=None, skip=None, out_ids=None, columns=None: ...,
    "Array.prefetch": lambda self, ids, *, stream=None: ...,
    "Array.append": lambda self, rows: ...,
    "Array.refresh": lambda self: ...,
    "Array.snapshot": lambda self, path: ...,
    "Array.scatter": lambda self, ids, rows, *, stream=None, wait=True, skip=None, row_ids=None: ...,
    "Mount.empty": lambda self, shape, dtype: ...,
    "Mount.asarray": lambda self, x: ...,
    "Array.scatter_add": lambda self, ids, rows, *, stream=None, wait=True: ...,
}


def parameters(function):
    """Those that may be given by position, and those that may not."""
    found = [one.replace(annotation=one.empty) for one in inspect.signature(function).parameters.values()]
    named = {one for one in found if one.kind is one.KEYWORD_ONLY}
    return [one for one in found if one not in named], named


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_keeps_its_arguments_their_order_and_their_defaults(name, monkeypatch):
    monkeypatch.undo()  # Or `Mount.launch` is the suite's wrapper.
    positional, named = parameters(operator.attrgetter(name)(gpufs))
    promised_positional, promised_named = parameters(SIGNATURES[name])
    assert positional[: len(promised_positional)] == promised_positional
    assert named >= promised_named
    added = *positional[len(promised_positional) :], *named - promised_named
    assert all(one.default is not one.empty for one in added)


def test_every_public_function_and_every_setting_of_a_mount_is_listed():
    names = [*gpufs.__all__, *(f"integrity.{name}" for name in gpufs.integrity.__all__)]
    assert {name for name in names if inspect.isfunction(operator.attrgetter(name)(gpufs))} <= SIGNATURES.keys()
    assert parameters(gpufs.mount) == parameters(SIGNATURES["mount"])


def test_the_settings_pickle_names_the_public_package():
    assert b"gpufs.api" not in pickle.dumps(gpufs.MountSettings())


def test_the_write_once_hint_is_write_only_and_create():
    assert gpufs.O_GWRONCE == gpufs.O_WRONLY | gpufs.O_CREAT


def test_stats_are_a_dataclass_of_totals_that_begin_at_zero(fs):
    names = "hits", "misses", "evictions", "requests", "bytes_fetched", "bytes_written"
    assert dataclasses.asdict(fs.stats()).items() >= dict.fromkeys(names, 0).items()
