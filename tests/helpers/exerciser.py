"""One kernel that runs a script of file operations in each warp, so that a launch does many and a GPU compiles once."""

import enum
from typing import NamedTuple

import numpy as np
from numba import cuda
from support import UNTOUCHED

import gpufs
from gpufs import (
    gappend,
    gappend_lane,
    gclose,
    gfsize,
    gfsync,
    gftruncate,
    ggather,
    gmmap,
    gmsync,
    gmunmap,
    gopen,
    gprefetch,
    gread,
    gread_row,
    gscatter,
    gwrite,
    gwrite_row,
)


class Do(enum.IntEnum):
    OPEN = 0
    CLOSE = 1
    READ = 2
    WRITE = 3
    APPEND = 4
    SIZE = 5
    TRUNCATE = 6
    SYNC = 7
    MAP = 8
    LOAD = 9  # Copy from the warp's view.
    STORE = 10  # Copy to it.
    SYNC_VIEW = 11
    UNMAP = 12
    GATHER = 13  # A READ by some lanes, a part each.
    SCATTER = 14
    READ_ROWS = 15  # A row a lane. The step's offset is the index of the first `Row` in its script.
    WRITE_ROWS = 16
    PREFETCH = 17  # By some lanes, a part each.
    APPEND_PARTS = 18  # Likewise. Its result is the sum of their offsets.


class Step(NamedTuple):
    do: Do
    which: int  # Of the warp's two descriptors.
    offset: int
    length: int
    detail: int  # Where the bytes are in `pool` or go in the script's output; or the flags, or the protection.
    lanes: int
    result: int


class Row(NamedTuple):
    handle: int
    number: int
    length: int
    place: int  # In `pool`, or in the script's output.


ANY = -1  # As a result: anything but an error.
LAST_RESULT = -1  # As an offset.

LOCAL_BYTES = 48
LOCAL_ROW_BYTES = 600  # More than the smallest page.
FAILED = -(1 << 40)
_MOST_TOLD = 40


@cuda.jit(device=True)
def _move_own_part(fs, fd, writes, buf, offset, lanes):
    """The last lane takes the first part. Every third lane has a call of its own, by a local array if its part fits."""
    share = -(-len(buf) // cuda.popc(lanes))
    start = min(len(buf), share * cuda.popc(lanes >> cuda.laneid + 1))
    part, local = buf[start : start + share], cuda.local.array(LOCAL_BYTES, np.uint8)
    if cuda.laneid % 3 or len(part) > LOCAL_BYTES:
        return gscatter(fs, fd, part, offset + start) if writes else ggather(fs, fd, part, offset + start)
    if writes:
        for at in range(len(part)):
            local[at] = part[at]
        return gscatter(fs, fd, local[: len(part)], offset + start)
    done = ggather(fs, fd, local[: len(part)], offset + start)
    for at in range(done):
        part[at] = local[at]
    return done


@cuda.jit(device=True)
def _prefetch_or_append(fs, fd, appends, buf, offset, lanes):
    """Lanes prefetch parts that overlap, and each append all of `buf`, since their order is not promised."""
    if appends:
        return gappend_lane(fs, fd, buf)
    share = len(buf) // cuda.popc(lanes)
    return gprefetch(fs, fd, offset + share * cuda.popc(lanes >> cuda.laneid + 1), 2 * share + 1)


@cuda.jit(device=True)
def _move_own_row(fs, writes, row, memory):
    """Every fifth lane reads by a later call, and every seventh to a local array if its row fits."""
    given, local = memory[row[3] : row[3] + row[2]], cuda.local.array(LOCAL_ROW_BYTES, np.uint8)
    if writes:
        return gwrite_row(fs, row[0], row[1], given)
    is_local = cuda.laneid % 7 == 3 and len(given) <= LOCAL_ROW_BYTES
    buf = local[: len(given)] if is_local else given
    done = gread_row(fs, row[0], row[1], buf) if cuda.laneid % 5 else 0
    if cuda.laneid % 5 == 0:
        done = gread_row(fs, row[0], row[1], buf)
    for at in range(done if is_local else 0):
        given[at] = local[at]
    return done


@cuda.jit
def interpret(fs, names, fds, steps, rows, starts, pool, out, results):
    """A row of `starts` is where a warp's steps begin, where its output does, and where its `rows` do."""
    warp = cuda.grid(1) // 32
    view = out[:0]
    result = 0
    for index in range(starts[warp, 0], starts[warp + 1, 0]):
        do, which, length, detail = steps[index, 0], steps[index, 1], steps[index, 3], steps[index, 4]
        offset = result if steps[index, 2] == LAST_RESULT else steps[index, 2]
        fd, place = fds[warp, which], starts[warp, 1] + detail
        result = 0
        if do == Do.OPEN:
            result = gopen(fs, names[warp], detail)
            fds[warp, which] = result
        elif do == Do.CLOSE:
            result = gclose(fs, fd)
        elif do == Do.READ:
            result = gread(fs, fd, out[place : place + length], offset)
        elif do == Do.WRITE:
            result = gwrite(fs, fd, pool[detail : detail + length], offset)
        elif do == Do.APPEND:
            result = gappend(fs, fd, pool[detail : detail + length])
        elif do == Do.SIZE:
            result = gfsize(fs, fd)
        elif do == Do.TRUNCATE:
            result = gftruncate(fs, fd, offset)
        elif do == Do.SYNC:
            result = gfsync(fs, fd)
        elif do == Do.MAP:
            view, result = gmmap(fs, fd, offset, length, detail)
        elif do == Do.LOAD:
            for at in range(cuda.laneid, min(length, len(view)), 32):
                out[place + at] = view[at]
        elif do == Do.STORE:
            for at in range(cuda.laneid, min(length, len(view) - offset), 32):
                view[offset + at] = pool[detail + at]
        elif do == Do.SYNC_VIEW:
            result = gmsync(fs, view)
        elif do == Do.UNMAP:
            result = gmunmap(fs, view)
        elif steps[index, 5] >> cuda.laneid & 1:
            if do >= Do.PREFETCH:
                part = pool[detail : detail + length]
                done = _prefetch_or_append(fs, fd, do == Do.APPEND_PARTS, part, offset, steps[index, 5])
            elif do == Do.SCATTER:
                done = _move_own_part(fs, fd, True, pool[detail : detail + length], offset, steps[index, 5])
            elif do == Do.GATHER:
                done = _move_own_part(fs, fd, False, out[place : place + length], offset, steps[index, 5])
            else:
                row = rows[starts[warp, 2] + offset + cuda.popc(steps[index, 5] >> cuda.laneid + 1)]
                done = _move_own_row(
                    fs, do == Do.WRITE_ROWS, row, pool if do == Do.WRITE_ROWS else out[starts[warp, 1] :]
                )
            cuda.atomic.add(results, index, done if done >= 0 else FAILED)
        if do < Do.GATHER:
            results[index] = result
        cuda.syncwarp()


class Script:
    """What one warp is to do in one launch. `run` fills in `results` and `output`."""

    def __init__(self, name):
        self.name = name
        self.steps, self.rows = [], []
        self.expected = bytearray()
        self.results = self.output = None

    def add(self, do, which=0, offset=0, length=0, detail=0, result=0, lanes=0):
        self.steps.append((do, which, offset, length, detail, lanes, result))

    def share_among_lanes(self, chance, share):
        """Make lane calls of this share of the reads and writes."""
        for index, step in enumerate(map(Step._make, self.steps)):
            if step.do in (Do.READ, Do.WRITE) and chance.random() < share:
                some = chance.getrandbits(32)
                lanes = chance.choice([2**32 - 1, some, some & chance.getrandbits(32) & some >> 1, 0, some >> 20])
                do = Do.GATHER if step.do == Do.READ else Do.SCATTER
                self.steps[index] = tuple(step._replace(do=do, lanes=lanes | 1 << chance.randrange(32)))

    def add_input(self, do, which, offset, length, expected):
        """A READ or a LOAD. What it does not fill of its buffer, and the byte after, must stay as they are."""
        self.add(do, which, offset, length, len(self.expected), len(expected) if do == Do.READ else 0)
        self.expected += expected.ljust(length + 1, bytes([UNTOUCHED]))

    def add_rows(self, do, chance, rows):
        """Give each `(array, number, bytes that it must hold or their place in the pool)` to some lane."""
        first, start = len(self.rows), len(self.expected)
        for array, number, source in rows:
            place = len(self.expected) if do == Do.READ_ROWS else source
            self.rows.append(Row(int(array), number, array.shape[1], place))
            self.expected += source + bytes([UNTOUCHED]) if do == Do.READ_ROWS else b""
        lanes = sum(1 << lane for lane in chance.sample(range(32), len(rows)))
        self.steps.append((do, 0, first, len(rows), start, lanes, sum(row.length for row in self.rows[first:])))

    def describe(self, index):
        return f"{self.name}, operation {index}: {Step(*self.steps[index])}"

    def check_output(self, wrong, where):
        """`wrong` has a truth value for each byte of the output. The message must suffice for a fault that is rare."""
        if wrong.any():
            edges = np.flatnonzero(np.diff(wrong, prepend=False, append=False)).reshape(-1, 2).tolist()
            told = [self._describe_wrong(*edge) for edge in edges[:_MOST_TOLD]]
            raise AssertionError("\n".join([f"{where}, wrong bytes in {len(edges)} stretches", *told]))

    def _describe_wrong(self, start, end):
        reads = Do.READ, Do.LOAD, Do.GATHER, Do.READ_ROWS
        index = max(index for index, step in enumerate(self.steps) if step[0] in reads and step[4] <= start)
        shown, first = slice(start, min(end, start + 24)), self.steps[index][4]
        got, expected = self.output[shown].tobytes().hex(), self.expected[shown].hex()
        return f"{self.describe(index)} gave {got} for {expected}, from {start - first} to {end - first}"


def run(fs, scripts, fds, pool, where, warps_a_block=1):
    """Run the scripts side by side, and check what each call returned. `fds` keeps descriptors between launches."""
    steps = np.array([step for script in scripts for step in script.steps], np.int64).reshape(-1, len(Step._fields))
    rows = np.array([row for script in scripts for row in script.rows] or [Row(0, 0, 0, 0)], np.int64)
    starts = np.cumsum(
        [(0, 0, 0)] + [(len(each.steps), len(each.expected), len(each.rows)) for each in scripts], axis=0
    )
    out = np.full(starts[-1, 1] + 1, UNTOUCHED, np.uint8)
    results = np.zeros(len(steps), np.int64)
    arrays = gpufs.paths([script.name for script in scripts]), fds, steps, rows, starts, pool, out, results
    try:
        fs.launch(interpret, len(scripts) // warps_a_block, 32 * warps_a_block, fs, *arrays, check=False)
    except gpufs.SimulationError as error:
        error.add_note(where)
        raise
    wrong = (results < 0) | (steps[:, -1] != ANY) & (results != steps[:, -1])
    for script, (first, place, _), (end, end_place, _) in zip(scripts, starts, starts[1:], strict=False):
        script.results, script.output = results[first:end], out[place:end_place]
        if wrong[first:end].any():
            index = int(wrong[first:end].argmax())
            raise AssertionError(f"{where}, {script.describe(index)} returned {script.results[index]}")
    fs.synchronize()
    return steps


def compile_while_whole(mount):
    """A kernel's first launch compiles it for a GPU, and the library too, which must not be a changed one."""
    with mount(seed=0) as fs:
        run(fs, [Script("idle")], np.zeros((1, 2), np.int64), np.zeros(1, np.uint8), "no steps")


def check_host_file(path, expected, where):
    actual = path.read_bytes()
    if actual != expected:
        at = next((at for at, pair in enumerate(zip(actual, expected, strict=False)) if pair[0] != pair[1]), "its end")
        sizes = f"{len(actual)} bytes, and should have {len(expected)}"
        raise AssertionError(f"{where}, the host's {path.name} has wrong bytes from {at}; it has {sizes}")
