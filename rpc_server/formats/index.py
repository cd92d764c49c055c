"""The index of a model that is saved in shards, such as model.safetensors.index.json: which file has each tensor."""

import functools
import json
import posixpath
import re

from rpc_server.formats.contents import Contents, Elsewhere
from rpc_server.formats.layout import brief
from rpc_server.formats.safetensors import MAX_HEADER_BYTES, MAX_VALUES
from rpc_server.formats.source import Source

SUFFIXES = (".index.json",)

_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')
_WEIGHT_MAP = re.compile(rb'"weight_map"\s*:\s*\{')


def matches(source: Source, start: bytes) -> bool:
    return bool(_OBJECT.match(start) and (_WEIGHT_MAP.search(start) or source.path.lower().endswith(SUFFIXES)))


def read(source: Source) -> Contents:
    if source.size_bytes > MAX_HEADER_BYTES:
        raise ValueError(f"this index has {source.size_bytes} bytes, over the limit of {MAX_HEADER_BYTES}")
    text = source.read(0, source.size_bytes)
    if sum(map(text.count, b",[{")) > MAX_VALUES:
        raise ValueError(f"this index has over {MAX_VALUES} values; open its shards by themselves")
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this index is damaged or cut short: {brief(error)}") from None
    if not (isinstance(index, dict) and isinstance(files := index.get("weight_map"), dict)):
        raise ValueError('this index has no "weight_map" from tensors to their files')
    folder = posixpath.dirname(source.path)
    return {name: functools.partial(_elsewhere, folder, name, file) for name, file in files.items()}


def _elsewhere(folder: str, name: str, file: object) -> Elsewhere:
    if not (isinstance(file, str) and file.isprintable()) or {"", ".."} & set(file.split("/")):
        raise ValueError(f"this index puts {brief(repr(name))} in {brief(repr(file))}, which is no file of its folder")
    return Elsewhere(posixpath.join(folder, posixpath.normpath(file)), name)
