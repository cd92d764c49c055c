"""Files that hold no rows that gpufs can serve, and that must not be taken for raw rows either."""

import io
import pickletools
import re
import zlib

from rpc_server.formats import zips
from rpc_server.formats.layout import brief
from rpc_server.formats.source import Source

_MOST_PAGE_BYTES = 1 << 20  # A longer file of markup is a corpus, and no server's answer.
_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*(<!doctype html|<html[\s>]|<\?xml[^>]*>\s*<error>)", re.IGNORECASE)
_REPLY = re.compile(  # What Hugging Face and GitHub answer with in place of a file.
    rb'\{\s*"error"\s*:.*\}|(Entry|Repository|Revision) not found|Invalid username or password\.|404: Not Found'
    rb"|Access to (model|dataset) \S+ is restricted[ -~]*"
)
_SIGNATURES = {
    rb"version https://git-lfs\.github\.com/spec/": "a Git LFS pointer; fetch the real file by `git lfs pull`",
    rb"\x28\xb5\x2f\xfd[\0-\x07\x20-\x27\x40-\x47\x60-\x67\x80-\x87\xa0-\xa7\xc0-\xc7\xe0-\xe7]": (
        "compressed by zstd; decompress it first"
    ),
    rb"\xfd7zXZ\0\0": "compressed by xz; decompress it first",
    rb"BZh[1-9]1AY&SY": "compressed by bzip2; decompress it first",
    rb"7z\xbc\xaf\x27\x1c\0": "a 7z archive; unpack it first",
    rb"\x04\x22\x4d\x18[\x40-\x7f][\x40\x50\x60\x70]": "compressed by LZ4; decompress it first",
    rb"MATLAB 5\.0 MAT-file": "a MATLAB file from before version 7.3; save it with -v7.3, or load it by scipy.io",
    rb"(?s)CDF[\1\2].{4}\0\0\0[\0\x0a]\0\0|CDF\x05.{8}\0\0\0[\0\x0a]\0\0": (
        "a classic netCDF file; convert it by `nccopy -k nc4`"
    ),
    rb"SQLite format 3\0": "an SQLite database; save its arrays with numpy.save",
    rb"(?s)Obj\x01.{1,200}avro\.": "an Avro file; convert it to Parquet",
    rb"\x88\xd8\x34\x01\x01\0\0\0": "llm.c's file of tokens; give dtype=uint16 and offset=1024",
    rb"\xa1\xd9\x34\x01\x07\0\0\0": "llm.c's file of tokens; give dtype=uint32 and offset=1024",
    rb"MMIDIDX\0\0": "Megatron's index of documents; its tokens are in the .bin beside it",
    rb"(?s).{257}ustar(\x0000|  \0)": "a tar archive; unpack it, or mount it by tar://",
}


def describe(source: Source, start: bytes) -> str | None:
    """Say what a file is and what to do with it, or return None unless that is beyond doubt."""
    for signature, description in _SIGNATURES.items():
        if re.match(signature, start):
            return description
    if zips.first_name(start):
        return "a zip archive, but not numpy.savez's or torch.save's; unpack it first"
    if _is_gzip(start):
        return "compressed by gzip; decompress it first"
    if source.size_bytes <= _MOST_PAGE_BYTES and _PAGE.match(start):
        return "an HTML or XML page, as a failed download leaves; fetch the file again"
    if source.size_bytes == len(start) and _REPLY.fullmatch(start.strip()):
        return f"a server's reply, as a failed download leaves: {brief(start.strip().decode('latin-1'))}"
    if start.startswith(b"ORC") and source.read(max(0, source.size_bytes - 5), 4) == b"\3ORC":
        return "an ORC file; convert it to Parquet"
    if _is_pickle(source, start):
        return "a pickle, which gpufs never runs; load it and save its arrays with numpy.save"
    return None


def _is_gzip(start: bytes) -> bool:
    try:
        return start.startswith(b"\x1f\x8b\x08") and bool(zlib.decompressobj(wbits=31).decompress(start, 1 << 16))
    except zlib.error:
        return False


def _is_pickle(source: Source, start: bytes) -> bool:
    """Tell whether a file starts with a protocol and valid opcodes, and ends with STOP."""
    if not re.match(rb"\x80[\2-\5][]}(c\x95]", start) or source.read(source.size_bytes - 1, 1) != b".":
        return False
    if start[2] == 0x95:  # A frame, with its length. joblib puts arrays between the opcodes, so they may not parse.
        return 0 < int.from_bytes(start[3:11], "little") <= source.size_bytes - 11
    stream, count = io.BytesIO(start), 0
    try:
        for _ in pickletools.genops(stream):
            count += 1
    except ValueError:
        return count >= 4 and stream.tell() == len(start) < source.size_bytes
    return stream.tell() == source.size_bytes
