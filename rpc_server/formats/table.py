"""The formats, and how a file's is recognised. A new format is one module and a row of FORMATS."""

import contextlib
import errno
from collections.abc import Callable, Collection
from typing import NamedTuple

from rpc_server.formats import (
    arrow,
    fbin,
    foreign,
    gguf,
    hdf5,
    index,
    npy,
    npz,
    parquet,
    raw,
    safetensors,
    torch_save,
    vecs,
    zarr,
)
from rpc_server.formats.contents import Contents
from rpc_server.formats.layout import Layout
from rpc_server.formats.source import KeptStart, Source
from rpc_server.formats.wanted import Wanted


class Format(NamedTuple):
    name: str
    suffixes: Collection[str]
    matches: Callable[[Source, bytes], bool]
    read: Callable[..., Contents]  # Takes the source. One with `could_be_chance` takes the caller's dtype too.
    new_header: Callable[[Layout, str], bytes] | None = None  # Takes the suffix too. None if we only read the format.
    could_be_chance: Callable[[Source, Layout], bool] | None = None  # For a header of bare counts, with no dtype.
    has_names: bool = True  # Whether a file may hold several arrays.
    has_checksums: bool = False  # Whether writing rows in place would spoil the file for its own library.


FORMATS = {
    format.name: format
    for format in (
        Format("npy", npy.SUFFIXES, npy.matches, npy.read, npy.new_header, has_names=False),
        Format("safetensors", safetensors.SUFFIXES, safetensors.matches, safetensors.read),
        Format("npz", npz.SUFFIXES, npz.matches, npz.read, has_checksums=True),
        Format("torch", torch_save.SUFFIXES, torch_save.matches, torch_save.read, has_checksums=True),
        Format("hdf5", hdf5.SUFFIXES, hdf5.matches, hdf5.read),
        Format("arrow", arrow.SUFFIXES, arrow.matches, arrow.read),
        Format("parquet", parquet.SUFFIXES, parquet.matches, parquet.read),
        Format("zarr", zarr.SUFFIXES, zarr.matches, zarr.read),
        Format("gguf", gguf.SUFFIXES, gguf.matches, gguf.read),
        Format("fbin", fbin.SUFFIXES, fbin.matches, fbin.read, fbin.new_header, fbin.could_be_chance, has_names=False),
        Format("vecs", vecs.SUFFIXES, vecs.matches, vecs.read, could_be_chance=vecs.could_be_chance, has_names=False),
    )
}
INDEX = Format("index", index.SUFFIXES, index.matches, index.read)  # Of "safetensors" or "torch", so no name for users.

# With these, dtype=uint8 describes the rows after the header. Any other file it opens as plain bytes.
_NEVER_PLAIN_BYTES = ".npy", ".safetensors", ".fbin", ".ibin", ".u8bin", ".i8bin"


def by_suffix(path: str) -> Format | None:
    suffix = fbin.suffix_of(path.rstrip("/"))
    return next((each for each in FORMATS.values() if suffix in each.suffixes), None)


def is_plainly_raw(path: str, wanted: Wanted) -> bool:
    """Tell whether the arguments ask for raw rows, whatever the file holds."""
    if wanted.offset or wanted.format:
        return wanted.format in (None, "raw")
    return wanted.is_plain_bytes and not path.lower().endswith(_NEVER_PLAIN_BYTES)


def by_name(source: KeptStart, name: str) -> Format:
    """Return the format that a caller asks for, or for a model's index the reader of that."""
    if source.is_folder and name != "zarr":
        raise not_a_file(source.path)
    return INDEX if name in ("safetensors", "torch") and INDEX.matches(source, source.start) else FORMATS[name]


def recognise(source: KeptStart) -> Format | str | None:
    """Return the format that a file has beyond doubt, or a description of one that we cannot read, or None."""
    if source.is_folder:
        return next((each for each in FORMATS.values() if each.name == "zarr" and each.matches(source, b"")), None)
    named = by_suffix(source.path)
    files = [each for each in FORMATS.values() if each.name != "zarr"] + [INDEX]
    for format in sorted(files, key=lambda each: each is not named):
        if format.matches(source, source.start):
            return format
    return foreign.describe(source, source.start)


def settle(source: Source, recognised: Format | str | None, wanted: Wanted) -> Format | None:
    """Weigh what was recognised against the suffix and the arguments. Return None for raw rows."""
    named = by_suffix(source.path)
    if source.is_folder and not recognised:
        raise not_a_file(source.path)
    if isinstance(recognised, str):
        raise ValueError(f'it is {recognised}. To read its bytes as they are, give format="raw"')
    if recognised and not recognised.could_be_chance:
        return recognised
    filling = _filling_rows(source, wanted)
    if recognised and recognised.could_be_chance:
        is_own_fbin = recognised is named and recognised.name == "fbin"
        is_counted = wanted.has_row_count and recognised is not named
        if filling and not is_own_fbin and (is_counted or recognised.could_be_chance(source, filling)):
            return None
        return recognised
    if named and not (wanted.may_be_raw and _may_lack_header(source, named, wanted, filling)):
        return named
    if not wanted.may_be_raw and source.path.lower().endswith(index.SUFFIXES):
        return INDEX
    if wanted.dtype is None and wanted.name is None:
        raise ValueError("it is in no known format; give dtype, and perhaps shape, to read it as raw rows")
    return None


def not_a_file(path: str) -> OSError:
    advice = "give a file in it, such as a model's index, or a list of its shards, as from fs.glob"
    return OSError(errno.EISDIR, f"it is a folder, and is not read as Zarr; {advice}", path)


def _filling_rows(source: Source, wanted: Wanted) -> Layout | None:
    """Return the raw rows that the arguments describe, if they fill the file exactly."""
    with contextlib.suppress(ValueError):
        if wanted.dtype is not None and wanted.name is None:
            layout = raw.layout_of(source.size_bytes, wanted.dtype, wanted.shape, 0)
            return layout if layout.end == source.size_bytes else None
    return None


def _may_lack_header(source: Source, named: Format, wanted: Wanted, filling: Layout | None) -> bool:
    """Tell whether a file that belies its suffix is raw, as `tofile` leaves it, and not a damaged one of its kind."""
    if not source.size_bytes and named.name != "vecs":  # Among shards, an emptied file would shift the later rows.
        return wanted.has_row_count
    if not (named.could_be_chance or named.name in ("npy", "safetensors")):
        return True
    if filling is None or wanted.shape is None:
        return False
    if wanted.has_row_count:
        return True
    if named.name == "npy":  # Unless it has the remains of a header.
        return b"NUMPY" not in (start := source.read(0, 32)) and b"descr" not in start
    if source.path.lower().endswith(_NEVER_PLAIN_BYTES) or len(filling.shape) != 2:
        return False
    return filling.shape[1].to_bytes(8, "little")[:4] not in source.read(0, 12)  # One cut short still gives its width.
