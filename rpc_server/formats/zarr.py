"""Arrays in Zarr 2 and 3 folders: JSON metadata, and a file for each chunk, or for each shard of chunks.

The library checks the metadata, and gives the dtype, the fill value and the chunks' names. It reads no chunk itself,
since it spends hundreds of microseconds of Python on each.
"""

import functools
import json
import math
import posixpath
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from rpc_server.formats import zarr_codecs
from rpc_server.formats.contents import Chunked, Contents, library
from rpc_server.formats.layout import Shape, brief
from rpc_server.formats.libraries import Refusal, Tree, bands_of_tiles, blaming, native_dtype, read_exactly, read_stored
from rpc_server.formats.source import Source
from rpc_server.formats.zarr_codecs import Codec

SUFFIXES = (".zarr",)
MAX_METADATA_BYTES = 100_000_000
MAX_DEPTH = 32
_OPEN_SHARDS = 8  # Of one array, each with its index.
_METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup")
_NO_CHUNK = 2**64 - 1

Document = dict[str, Any]
Fetch = Callable[[Shape], bytes | None]  # Gives the stored chunk at an index, or None if it was never written.


def matches(source: Source, start: bytes) -> bool:
    return source.is_folder and any(_child(source, name) for name in _METADATA_NAMES)


def read(source: Source) -> Contents:
    library("zarr", "zarr")
    with blaming("the Zarr metadata"):
        document = _metadata(source, "") if source.is_folder else None
    if document is None:
        raise Refusal("it is no Zarr array or group, which is a folder with zarr.json, .zarray or .zgroup in it")
    if _is_array(document):
        return {None: partial(_rows, source, "")}
    return Tree("the Zarr group", partial(_walk, source, ""), partial(_has, source), partial(_rows, source))


def _child(root: Source, name: str) -> Source | None:
    try:
        return root.open(posixpath.join(root.path, name))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _metadata(root: Source, node: str) -> Document | None:
    for name in _METADATA_NAMES:
        if file := _child(root, posixpath.join(node, name)):
            if file.size_bytes > MAX_METADATA_BYTES:
                raise ValueError(f"{name} is longer than the limit of {MAX_METADATA_BYTES} bytes")
            document = json.loads(file.read(0, file.size_bytes))
            return {"node_type": "array" if name == ".zarray" else "group", **document}
    return None


def _is_array(document: Document | None) -> bool:
    return document is not None and document["node_type"] == "array"


def _has(root: Source, name: str) -> bool:
    name = name.removeprefix("/")
    if "\0" in name or {"", ".", ".."} & set(name.split("/")):
        return False
    try:
        return _is_array(_metadata(root, name))
    except (ValueError, TypeError, RecursionError):
        return True  # Its rows will raise the cause.


def _walk(root: Source, group: str) -> Iterator[str]:
    if group.count("/") >= MAX_DEPTH:
        raise ValueError(f"its groups nest over {MAX_DEPTH} deep")
    for name in sorted((root.open(posixpath.join(root.path, group)) if group else root).names()):
        node = posixpath.join(group, name)
        if name in (*_METADATA_NAMES, ".zattrs", ".zmetadata"):
            continue
        if _has(root, node):
            yield node
        elif _metadata(root, node):
            yield from _walk(root, node)


def _rows(root: Source, name: str) -> Chunked:
    what, node = f"Zarr array {brief(repr(name))}" if name else "the Zarr array", name.removeprefix("/")
    with blaming(what):
        document = _metadata(root, node) or {}
        tile_shape, codecs = _grid_and_codecs(document)
        sharding = codecs[0][1] if [name for name, _ in codecs] == ["sharding_indexed"] else None
        codecs = _named(sharding["codecs"]) if sharding else codecs
        zarr_codecs.check_allowed(what, codecs + _named(sharding.get("index_codecs", [])) if sharding else codecs)

        zarr = library("zarr", "zarr")
        array = zarr.Array.from_dict(zarr.storage.StorePath(zarr.storage.MemoryStore()), _for_library(document))
        shape, dtype = array.shape, native_dtype(what, array.dtype, array.shape)
        open_file = partial(_open_chunk, root, node, array.metadata.encode_chunk_key, len(shape))
        fetch: Fetch = partial(_fetch_file, open_file)
        if sharding:
            fetch = _Shards(what, open_file, tile_shape, sharding).fetch
            tile_shape = tuple(sharding["chunk_shape"])
        decode = zarr_codecs.decoder(what, codecs, array.dtype, tile_shape)
        fill = np.zeros((), dtype) if array.fill_value is None else np.array(array.fill_value).astype(dtype)
        blank = np.broadcast_to(fill, tile_shape or (1,))

    def read_tile(index: Shape) -> np.ndarray:
        data = fetch(index)
        return blank if data is None else decode(data).reshape(blank.shape)

    return bands_of_tiles(what, dtype, shape, tile_shape, read_tile)


def _for_library(document: Document) -> Document:
    """Drop an empty list of filters, which other writers leave and the library warns of."""
    return {**document, "filters": document.get("filters") or None} if document["zarr_format"] == 2 else document


def _grid_and_codecs(document: Document) -> tuple[Shape, list[Codec]]:
    """Return the shape of what one file holds, and its codecs. Those of Zarr 2 are put as Zarr 3 would have them."""
    if document["zarr_format"] != 2:
        grid = document["chunk_grid"]
        if grid["name"] != "regular" or document.get("storage_transformers"):
            raise ValueError("its chunk grid is not regular, or it has storage transformers")
        return tuple(grid["configuration"]["chunk_shape"]), _named(document["codecs"])
    chunks = tuple(document["chunks"])
    stages = [(each["id"], each) for each in [*(document.get("filters") or []), document.get("compressor")] if each]
    count = next((i for i, (name, _) in enumerate(stages) if not zarr_codecs.is_array_codec(name)), len(stages))
    transposes = [("transpose", {"order": range(len(chunks))[::-1]})] if chunks and document["order"] == "F" else []
    return chunks, [*transposes, *stages[:count], ("bytes", {}), *stages[count:]]


def _named(entries: list[Any]) -> list[Codec]:
    entries = [{"name": each} if isinstance(each, str) else each for each in entries]
    return [(each["name"].removeprefix("numcodecs."), each.get("configuration", {})) for each in entries]


def _open_chunk(root: Source, node: str, key_of: Callable[[Shape], str], axes: int, index: Shape) -> Source | None:
    file = _child(root, posixpath.join(node, key_of(index[:axes])))
    if not file and not any(_child(root, posixpath.join(node, name)) for name in _METADATA_NAMES):
        raise Refusal("the Zarr array was moved or removed while it was open")  # So this is no unwritten chunk.
    return file


def _fetch_file(open_file: Callable[[Shape], Source | None], index: Shape) -> bytes | None:
    file = open_file(index)
    return read_stored(file, 0, file.size_bytes) if file else None


class _Shards:
    """The chunks within an array's shards. A shard starts or ends with an index: an offset and a length for each."""

    def __init__(self, what: str, open_file: Callable[[Shape], Source | None], shape: Shape, options: Document) -> None:
        counts = tuple(length // step for length, step in zip(shape, options["chunk_shape"], strict=True))
        codecs = _named(options["index_codecs"])
        if any(name not in ("bytes", "crc32c") for name, _ in codecs):
            raise ValueError("the index of its shards has codecs other than bytes and crc32c")
        decode = zarr_codecs.decoder(what, codecs, np.dtype("<u8"), (*counts, 2))
        index_bytes = 16 * math.prod(counts) + 4 * (len(codecs) - 1)
        is_at_start = options.get("index_location") == "start"

        @functools.lru_cache(_OPEN_SHARDS)
        def open_shard(index: Shape) -> tuple[Source, np.ndarray] | None:
            if not (file := open_file(index)):
                return None
            return file, decode(read_exactly(file, 0 if is_at_start else file.size_bytes - index_bytes, index_bytes))

        self._counts, self._open = counts, open_shard

    def fetch(self, index: Shape) -> bytes | None:
        places = [divmod(position, count) for position, count in zip(index, self._counts, strict=False)]
        if not (shard := self._open(tuple(outer for outer, _ in places))):
            return None
        file, table = shard
        offset, count = table[tuple(inner for _, inner in places)].tolist()
        return None if offset == count == _NO_CHUNK else read_stored(file, offset, count)
