"""The kernels of `grep.py`.

Files are cut into *spans*. A warp opens its span's file and reads it into shared memory a *chunk* at a time, and each
lane scans one *strip* of the chunk, eight bytes at once. A line may cross any of these edges, so the kernel runs twice:
first to summarize every span, then, told what came before, to locate whole lines in the spans that have a match.
"""

import errno
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from gpufs import O_RDONLY, gappend, gclose, gopen, gread

ALL_LANES = 0xFFFFFFFF
STRIP_WORDS = 31  # Odd, so that the lanes read different banks of shared memory.
CHUNK_BYTES = 32 * STRIP_WORDS * 8
NUMBER_BYTES = 20  # Room for any line number and its colon.
NEVER = 1 << 62
ONES = 0x0101010101010101
NEWLINE, COLON, ZERO = b"\n:0"
NEWLINES = NEWLINE * ONES


class Summary(NamedTuple):
    """What a run of bytes holds. A line *ends* at a newline or a NUL, and a *hit* is where a pattern starts."""

    ends: int
    hits: int
    last_end: int
    last_hit: int
    first_nul: int


def record(*names: str) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in names], align=True)


NOTHING = Summary(0, 0, -1, -1, NEVER)
PATTERN = record("length", "first", "first_mask", "second", "second_mask")
SPAN = record("file", "size", "start", "stop", "slot", "room", "error")
LINE = record("number", "start", "end")
JOB = record("slot", "count", "line_at", "prefix_end", "error")


@cuda.jit(device=True)
def join(a: Summary, b: Summary) -> Summary:
    """The summary of two runs together."""
    last_end, last_hit = max(a.last_end, b.last_end), max(a.last_hit, b.last_hit)
    return Summary(a.ends + b.ends, a.hits + b.hits, last_end, last_hit, min(a.first_nul, b.first_nul))


@cuda.jit(device=True)
def from_lane(summary: Summary, lane: int) -> Summary:
    """Per warp. The summary that another lane holds."""
    return Summary(
        cuda.shfl_sync(ALL_LANES, summary.ends, lane),
        cuda.shfl_sync(ALL_LANES, summary.hits, lane),
        cuda.shfl_sync(ALL_LANES, summary.last_end, lane),
        cuda.shfl_sync(ALL_LANES, summary.last_hit, lane),
        cuda.shfl_sync(ALL_LANES, summary.first_nul, lane),
    )


@cuda.jit(device=True)
def zero_bytes(word: int) -> int:
    """A *mask* of the word's zero bytes: the lowest bit of each is set."""
    word |= word >> 4
    word |= word >> 2
    return ~(word | (word >> 1)) & ONES


@cuda.jit(device=True)
def first_byte(mask: int) -> int:
    return (cuda.ffs(mask) - 1) >> 3


@cuda.jit(device=True)
def last_byte(mask: int) -> int:
    return (63 - cuda.clz(mask)) >> 3


@cuda.jit(device=True)
def lane_strip(text: Any) -> range:
    """Per lane. The words that it scans, which reach just past the text if the file ends in this chunk."""
    first = cuda.threadIdx.x * STRIP_WORDS
    return range(first, min(first + STRIP_WORDS, len(text) // 8 + 1))


@cuda.jit(device=True)
def find_hits(word: int, at: int, text: Any, patterns: Any, letters: Any) -> int:
    """Per lane. A mask of the hits in the word at `text[at]`. Two letters are tried on all eight bytes at once."""
    hits = 0
    for row in range(len(patterns)):
        pattern = patterns[row]
        first = (word ^ pattern["first"]) & pattern["first_mask"]
        second = ((word >> 8) ^ pattern["second"]) & pattern["second_mask"]
        candidates = zero_bytes(first | second)
        while candidates:
            start, same = at + first_byte(candidates), 0
            while same < pattern["length"] and start + same < len(text) and text[start + same] == letters[row, same]:
                same += 1
            if same == pattern["length"] and start < len(text):
                hits |= candidates & -candidates
            candidates &= candidates - 1
    return hits


@cuda.jit(device=True)
def summarize(words: Any, offset: int, text: Any, patterns: Any, letters: Any) -> Summary:
    """Per lane. Scan a strip of the chunk that was read from `offset`."""
    end_count, hit_count, last_end, last_hit, first_nul = 0, 0, -1, -1, NEVER
    for index in lane_strip(text):
        word, at = words[index], index * 8
        nuls = zero_bytes(word)
        if nuls:
            first_nul = min(first_nul, offset + at + first_byte(nuls))
        ends = nuls | zero_bytes(word ^ NEWLINES)
        if ends:
            end_count += cuda.popc(ends)
            last_end = offset + at + last_byte(ends)
        hits = find_hits(word, at, text, patterns, letters)
        if hits:
            hit_count += cuda.popc(hits)
            last_hit = offset + at + last_byte(hits)
    return Summary(end_count, hit_count, last_end, last_hit, first_nul)


@cuda.jit(device=True)
def locate(
    words: Any, offset: int, text: Any, patterns: Any, letters: Any, before: Summary, found: Any, out: Any
) -> None:
    """Per lane. Count the matching lines that end in a strip, and store them while `out` has room."""
    number, last_end, matched = before.ends, before.last_end, before.last_hit > before.last_end
    for index in lane_strip(text):
        word, at = words[index], index * 8
        ends = zero_bytes(word) | zero_bytes(word ^ NEWLINES)
        hits = find_hits(word, at, text, patterns, letters)
        while ends:
            end = offset + at + first_byte(ends)
            through_end = ends ^ (ends - 1)
            number += 1
            if matched or hits & through_end:
                slot = cuda.atomic.add(found, cuda.blockIdx.x, 1)
                if slot < len(out):
                    line = out[slot]
                    line["number"], line["start"], line["end"] = number, last_end + 1, end
            last_end, matched = end, False
            hits &= ~through_end
            ends &= ~through_end
        matched = matched or hits != 0


@cuda.jit
def search(fs: Any, paths: Any, patterns: Any, letters: Any, spans: Any, sums: Any, found: Any, lines: Any) -> None:
    """Add a span to its row of `sums` in each block, which is one warp. Locate its lines too, if it has room."""
    lane, span, row = cuda.threadIdx.x, spans[cuda.blockIdx.x], sums[cuda.blockIdx.x]
    words = cuda.shared.array(0, np.int64)
    buffer = words.view(np.uint8)
    reach = CHUNK_BYTES + letters.shape[1]  # A hit may start at the chunk's last byte.
    out = lines[span["slot"] : span["slot"] + span["room"]]
    total = Summary(row[0], row[1], row[2], row[3], row[4])

    fd = gopen(fs, paths[span["file"]], O_RDONLY)
    if fd < 0:
        span["error"] = -fd
        return
    for offset in range(span["start"], span["stop"], CHUNK_BYTES):
        size = gread(fs, fd, buffer[: min(reach, span["size"] - offset)], offset)
        if size < 0:
            span["error"] = -size
            break
        if lane < 8:
            buffer[size + lane] = NEWLINE  # This fills the last word, and ends a last line that has no newline.
        cuda.syncwarp()
        text = buffer[:size]
        strip = summarize(words, offset, text, patterns, letters)

        through = strip  # A prefix sum: it grows to cover this lane's strip and all those before it.
        for distance in (1, 2, 4, 8, 16):
            earlier = from_lane(through, (lane - distance) % 32)
            if lane >= distance:
                through = join(earlier, through)
        earlier = from_lane(through, (lane - 1) % 32)
        before = join(total, earlier) if lane else total
        if span["room"] and strip.ends and (strip.hits or before.last_hit > before.last_end):
            locate(words, offset, text, patterns, letters, before, found, out)
        total = join(total, from_lane(through, 31))
    gclose(fs, fd)
    if lane == 0:
        row[0], row[1], row[2], row[3], row[4] = total


@cuda.jit(device=True)
def put_number(buffer: Any, at: int, number: int) -> int:
    """Per warp, a digit a lane. Store a positive number and a colon, and return where they end."""
    lane, rest = cuda.threadIdx.x, number
    for _ in range(lane):
        rest //= 10
    digits = cuda.popc(cuda.ballot_sync(ALL_LANES, rest > 0))
    if lane < digits:
        buffer[at + digits - 1 - lane] = ZERO + rest % 10
    elif lane == digits:
        buffer[at + digits] = COLON
    return at + digits + 1


@cuda.jit
def append_lines(fs: Any, out_fd: int, paths: Any, jobs: Any, lines: Any, numbered: bool, scratch: Any) -> None:
    """Append one span's lines in each block, which is one warp. Each is built after its prefix in `scratch`."""
    lane, job = cuda.threadIdx.x, jobs[cuda.blockIdx.x]
    fd = gopen(fs, paths[cuda.blockIdx.x], O_RDONLY)
    if fd < 0:
        job["error"] = -fd
        return
    for slot in range(job["slot"], job["slot"] + job["count"]):
        line, text_at = lines[slot], job["prefix_end"]
        if numbered:
            text_at = put_number(scratch, text_at, line["number"])
        end = text_at + line["end"] - line["start"]
        if gread(fs, fd, scratch[text_at:end], line["start"]) != end - text_at:
            job["error"] = errno.ESTALE  # The file has shrunk. `launch` raises any other failure.
            break
        if lane == 0:
            scratch[end] = NEWLINE
        if gappend(fs, out_fd, scratch[job["line_at"] : end + 1]) < 0:
            break
    gclose(fs, fd)


@cuda.jit
def append_text(fs: Any, out_fd: int, text: Any) -> None:
    gappend(fs, out_fd, text)
