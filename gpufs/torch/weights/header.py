"""The header of a safetensors file of PyTorch's tensors."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from rpc_server.formats.safetensors import _DTYPES as DTYPES
from rpc_server.formats.safetensors import MAX_HEADER_BYTES, _layout

_METADATA = "__metadata__"
PACKED = "F4"  # A header counts its values, and PyTorch their pairs.
_KINDS = {f"torch.{name}": kind for kind, name in DTYPES.items()} | {"torch.float4_e2m1fn_x2": PACKED}


def of(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None) -> bytes:
    """Return all that comes before these tensors' bytes, in their order. Raise if the format cannot hold them."""
    metadata = {} if metadata is None else metadata
    if not (isinstance(metadata, Mapping) and all(isinstance(text, str) for pair in metadata.items() for text in pair)):
        raise TypeError("metadata must be a dict from strings to strings")
    entries: dict[str, Any] = {_METADATA: {"format": "pt", **metadata}}
    offset = 0
    for name, tensor in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a string, not {name!r}")
        if name == _METADATA:
            raise ValueError(f"safetensors keeps the name {name!r} for itself")
        kind, shape = _KINDS.get(str(tensor.dtype)), list(tensor.shape)
        if kind is None or (kind == PACKED and not shape):
            raise TypeError(f"safetensors cannot hold {name!r}, a {tensor.dtype} tensor of the shape {shape}")
        if kind == PACKED:
            shape[-1] *= 2
        entries[name] = {"dtype": kind, "shape": shape, "data_offsets": [offset, offset := offset + tensor.nbytes]}
    body = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    body += b" " * (-len(body) % 8)
    if len(body) > MAX_HEADER_BYTES:
        raise ValueError(f"the header would take {len(body)} bytes, and safetensors allows {MAX_HEADER_BYTES}")
    return len(body).to_bytes(8, "little") + body


def entry_of(member: Any) -> dict[str, Any] | None:
    """Return what a safetensors header says of a member of its `Contents`, or None for another format's."""
    return member.args[1] if getattr(member, "func", None) is _layout else None
