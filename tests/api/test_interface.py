"""The names, argument order and defaults that users' programs rely on. More may be added, but these stay."""

import dataclasses
import inspect
import operator

import numpy as np
import pytest

import gpufs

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
    "gprefetch": lambda fs, fd, offset, nbytes: ...,
    "mount": lambda root=".", *, page_size=4096, readonly=False, device=None, server=None, max_open=16384: ...,
    "paths": lambda names: ...,
    "Mount.launch": lambda self, kernel, grid, block, *args, stream=None, shared_mem=0, wait=True, check=True: ...,
    "Mount.invalidate": lambda self, path=None: ...,
    "Mount.open": lambda self, path, mode="r", *, flags=0, pin=False: ...,
    "Mount.array": (
        lambda self, path, name=None, *, mode="r", dtype=None, shape=None, offset=0, cache=True, pin=False: ...
    ),
    "File.read": lambda self, array, offset=0, *, stream=None: ...,
    "File.write": lambda self, array, offset=0, *, stream=None: ...,
    "File.pread": lambda self, array, offset=0, *, stream=None: ...,
    "File.pwrite": lambda self, array, offset=0, *, stream=None: ...,
    "Array.gather": lambda self, ids, out=None, *, stream=None: ...,
    "Array.scatter": lambda self, ids, rows, *, stream=None: ...,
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
    assert all(one.default is not one.empty for one in (*positional[len(promised_positional) :], *named))


def test_the_write_once_hint_is_write_only_and_create():
    assert gpufs.O_GWRONCE == gpufs.O_WRONLY | gpufs.O_CREAT


def test_stats_are_a_dataclass_of_totals_that_begin_at_zero(fs):
    names = "hits", "misses", "evictions", "requests", "bytes_fetched", "bytes_written"
    assert dataclasses.asdict(fs.stats()).items() >= dict.fromkeys(names, 0).items()
