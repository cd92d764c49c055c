"""The benchmarks' Triton kernel. Only the group that runs it imports this, since Triton is optional."""

from typing import Any

import triton
import triton.language as tl

import gpufs
from gpufs.triton import gread_row


@triton.jit
def _gather(fs, table, ids, out, count, WORDS: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gread_row(fs, table, tl.load(ids + at, at < count), out + at * WORDS, 8 * WORDS, mask=at < count)


def gather(fs: gpufs.Mount, table: gpufs.Array, block: int, warps: int, ids: Any, out: Any) -> None:
    """Queue a gather of rows of words, in programs of `block` ids."""
    _gather[(triton.cdiv(len(ids), block),)](fs, table, ids, out, len(ids), out.shape[1], block, num_warps=warps)
