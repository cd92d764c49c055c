"""The files of torch.save: a zip archive with a pickle that describes the tensors, and a member for each storage.

Before PyTorch 1.6 it was no archive: five pickles came first, and then each storage after its count of items.

A tensor's name is the keys and list indices that lead to it, joined by dots. PyTorch is not imported.
"""

import functools
import io
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rpc_server.formats import pickles, strided, zips
from rpc_server.formats.contents import MAX_CHUNK_BYTES, Contents, Rows
from rpc_server.formats.layout import MAX_FILE_BYTES, brief, checked_layout, to_dtype
from rpc_server.formats.pickles import Name, Object, Persistent
from rpc_server.formats.source import Source

SUFFIXES = (".pt", ".pth")
MAX_PICKLE_BYTES = 256 << 20
MAX_DEPTH = 100
_MAX_NAMES_BYTES = 100_000_000

_FIRST_MEMBER = re.compile(rb"[^/]+/(data\.pkl|data/\d+|version|\.data/version)")
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
}
_DTYPES = {  # By the class of a storage, or by the dtype that a tensor names. Packed items come as their bytes.
    **{f"{module}.{kind}Storage": name for kind, name in _STORAGES.items() for module in ("torch", "torch.cuda")},
    **{f"torch.{name}": name for name in (*_STORAGES.values(), "uint16", "uint32", "uint64")},
    **{f"torch.float8_{kind}": f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    **{f"torch.{name}": "uint8" for name in ("float4_e2m1fn_x2", "bits8", "bits4x2", "bits2x4", "bits1x8")},
    "torch.bits16": "uint16",
    "torch.complex32": "V4",
}
_LEGACY_DTYPES = _DTYPES | {"torch.storage.UntypedStorage": "uint8"}
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_COUNT_BYTES = 8
_FIRST_TRY_BYTES = 256 << 10
_BIG_ENDIAN = "torch.save wrote it on a big-endian machine; load it and save it again"
_REBUILD = "torch._utils._rebuild_"
_PARAMETERS = _REBUILD + "parameter", _REBUILD + "parameter_with_state"
_SUBCLASS = "torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"


class _Storage(NamedTuple):
    offset: int
    size_bytes: int


_FindStorage = Callable[[str], _Storage]


def matches(source: Source, start: bytes) -> bool:
    if name := zips.first_name(start):
        return bool(_FIRST_MEMBER.fullmatch(name)) or (source.path.endswith(SUFFIXES) and not name.endswith(b".npy"))
    return _is_legacy(start)


def _is_legacy(start: bytes) -> bool:
    return start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32]


def read(source: Source) -> Contents:
    value, storage, has_storages = (_read_legacy if _is_legacy(source.read(0, 32)) else _read_archive)(source)
    contents: dict[str | None, Callable[[], Rows]] = {}
    for name, tensor in _Walk().tensors(value):
        contents[name] = functools.partial(_rows, source, storage, name, None if name in contents else tensor)
    if has_storages and not contents:
        advice = "save model.state_dict() instead"
        raise ValueError(f"torch.save put its tensors within objects, whose classes gpufs never runs; {advice}")
    return contents


def _read_archive(source: Source) -> tuple[Any, _FindStorage, bool]:
    """Return what was saved, a function that finds a storage by its key, and whether there is any."""
    members = zips.members(source, "torch.save")
    folder = next((name[:-8] for name in members if name.partition("/")[2] == "data.pkl"), None)
    if folder is None:
        raise ValueError("it is a zip archive with no data.pkl, so not torch.save's; unpack it first")
    if (order := members.get(folder + "byteorder")) and zips.Member(source, order).start(8) != b"little":
        raise ValueError(_BIG_ENDIAN)
    pickle = zips.Member(source, members[folder + "data.pkl"])
    if pickle.size_bytes > MAX_PICKLE_BYTES:
        raise ValueError(f"its torch.save pickle has {pickle.size_bytes} bytes, over the limit of {MAX_PICKLE_BYTES}")
    storages = {name.removeprefix(f"{folder}data/"): each for name, each in members.items() if f"{folder}data/" in name}
    storage = functools.cache(functools.partial(_storage, source, storages))
    return pickles.parse(bytes(pickle.whole())), storage, bool(storages)


def _read_legacy(source: Source) -> tuple[Any, _FindStorage, bool]:
    """Return as `_read_archive`."""
    references: list[Persistent] = []
    (_, _, machine, value, keys), offset = _legacy_pickles(source, references)
    if ("little_endian", False) in (_items(machine) or ()):
        raise ValueError(_BIG_ENDIAN)
    sizes, storages = dict(map(_legacy_size, references)), {}
    for _, key in _items(keys) or ():
        if not isinstance(key, str) or key not in sizes:
            raise ValueError("torch.save's list of its storages is damaged")
        storages[key] = _Storage(offset + _COUNT_BYTES, sizes[key])
        offset += _COUNT_BYTES + sizes[key]
    if offset != source.size_bytes or len(storages) < len(sizes):
        cause = "cut short" if offset > source.size_bytes else "damaged"
        raise ValueError(f"it is {cause}: torch.save's storages do not end with the file; fetch it again")
    return value, storages.__getitem__, bool(storages)


def _legacy_pickles(source: Source, references: list[Persistent]) -> tuple[list[Any], int]:
    """Return the five values, and where they end. Nothing gives their length, so ever more of the file is tried."""
    most_bytes, length = min(source.size_bytes, MAX_PICKLE_BYTES), _FIRST_TRY_BYTES
    while True:
        stream = io.BytesIO(source.read(0, min(length, most_bytes)))
        try:
            return [pickles.parse(stream, references) for _ in range(5)], stream.tell()
        except ValueError as error:
            if stream.read(1) or length >= most_bytes:
                raise ValueError(f"torch.save's file is cut short or unreadable: {error}") from None
        references.clear()
        length *= 8


def _legacy_size(reference: Persistent) -> tuple[str, int]:
    """Return a storage's key and its bytes."""
    match reference.id:
        case ("storage", Name(kind), str(key), _, int(count), None) if count >= 0 and kind in _LEGACY_DTYPES:
            return key, count * to_dtype(_LEGACY_DTYPES[kind]).itemsize
        case ("module", *_):
            raise ValueError("torch.save was given a module, whose class gpufs never runs; save its state_dict()")
    raise ValueError("torch.save wrote a kind of storage that gpufs does not know; load the file and save it again")


class _Walk:
    """A search of nested dicts, lists and tuples. One may be in many others, so the work needs its own limit."""

    def __init__(self) -> None:
        self._keys: list[str] = []
        self._within: set[int] = set()
        self._steps = self._names_bytes = 0

    def tensors(self, value: Any) -> Iterator[tuple[str | None, Object]]:
        if isinstance(value, Object) and _maker(value).startswith((_REBUILD, *_SUBCLASS)):
            self._spend(sum(map(len, self._keys)))
            yield ".".join(self._keys) if self._keys else None, value
        elif id(value) not in self._within and (items := _items(value)):
            self._within.add(id(value))
            for key, item in items:
                self._spend(0)
                if isinstance(item, Object | tuple) and (text := _key_text(key)) is not None:
                    self._keys.append(text)
                    yield from self.tensors(item)
                    self._keys.pop()
            self._within.remove(id(value))

    def _spend(self, name_bytes: int) -> None:
        self._steps += 1
        self._names_bytes += name_bytes
        if self._steps > pickles.MAX_OPCODES or self._names_bytes > _MAX_NAMES_BYTES or len(self._keys) > MAX_DEPTH:
            raise ValueError(f"its torch.save pickle has too many values, or nests them over {MAX_DEPTH} deep")


def _items(value: Any) -> Iterator[tuple[Any, Any]] | None:
    if isinstance(value, Object):
        return enumerate(value.values) if value.keys is None else zip(value.keys, value.values, strict=True)
    return enumerate(value) if type(value) is tuple else None


def _key_text(key: Any) -> str | None:
    is_plain = isinstance(key, str | float | None) or (isinstance(key, int) and key.bit_length() <= 128)
    return str(key) if is_plain else None


def _maker(value: Any) -> str:
    return value.maker.text if isinstance(value, Object) and isinstance(value.maker, Name) else ""


def _storage(source: Source, storages: dict[str, zipfile.ZipInfo], key: str) -> _Storage:
    if key not in storages:
        raise ValueError(f"it is damaged: its storage {brief(repr(key))} is missing")
    if not (member := zips.Member(source, storages[key])).is_stored:
        raise ValueError("its storage has been compressed since it was saved; load the file and save it again")
    return _Storage(member.offset, member.size_bytes)


def _rows(source: Source, storage: _FindStorage, name: str | None, tensor: Object | None) -> Rows:
    try:
        if tensor is None:
            raise ValueError("its name is that of another too, once their keys are joined by dots")
        key, view = _view(_unwrapped(tensor))
        member = storage(key)
        if not view.span:
            view = view._replace(offset=0)
        if (end := view.offset + view.span) > member.size_bytes:
            raise ValueError(f"it is damaged: it needs {end} bytes of a storage that has {member.size_bytes}")
        if math.prod(view.shape) * view.dtype.itemsize > max(member.size_bytes, MAX_CHUNK_BYTES):
            raise ValueError(f"it repeats its items to over {MAX_CHUNK_BYTES} bytes; save tensor.contiguous()")
        return strided.rows_of(source, view._replace(offset=member.offset + view.offset))
    except ValueError as error:
        raise ValueError(f"torch.save's tensor{'' if name is None else ' ' + brief(repr(name))}: {error}") from None


def _unwrapped(tensor: Object) -> Object:
    """Return the plain tensor within a parameter, a subclass, or one with attributes."""
    for _ in range(MAX_DEPTH):
        match tensor.arguments:
            case (Object() as inner, *_) if _maker(tensor) in _PARAMETERS:
                tensor = inner
            case (maker, _, arguments, _) if _maker(tensor) in _SUBCLASS:
                tensor = Object(maker, arguments)
            case _:
                break
    return tensor


def _view(tensor: Object) -> tuple[str, strided.View]:
    """Return the key of a tensor's storage, and its items within that."""
    version = _maker(tensor).removeprefix(_REBUILD)
    if version not in ("tensor", "tensor_v2", "tensor_v3"):
        raise ValueError(f"it is no plain, dense tensor, but one for {brief(_maker(tensor))}; save a dense copy")
    match tensor.arguments:
        case (Persistent(("storage", kind, str(key), *_)), start, tuple(shape), tuple(strides), *rest):
            rest = rest[2:]  # After requires_grad and the hooks.
            kind = rest.pop(0) if version == "tensor_v3" and rest else kind
        case _:
            raise ValueError("it is damaged: it needs a storage, an offset, a shape and strides")
    if not isinstance(kind, Name) or kind.text not in _DTYPES:
        raise ValueError(f"its dtype is unknown: {brief(kind.text) if isinstance(kind, Name) else 'it has no name'}")
    if any(isinstance(flags, Object) and flags.values for flags in rest):
        raise ValueError("it is a lazy conjugate or negative; save tensor.resolve_conj().resolve_neg()")
    dtype = checked_layout(to_dtype(_DTYPES[kind.text]), shape, 0).dtype
    if len(strides) != len(shape) or not all(type(n) is int and 0 <= n <= MAX_FILE_BYTES for n in (start, *strides)):
        raise ValueError("it is damaged: its offset and strides must be whole numbers, none negative")
    return key, strided.View(dtype, shape, tuple(n * dtype.itemsize for n in strides), start * dtype.itemsize)
