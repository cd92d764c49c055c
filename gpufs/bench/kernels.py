"""The benchmarks' kernels, and their data: word `i` of a file is `(i + 1) * MULTIPLIER`, so no two are alike."""

from typing import Any

from numba import cuda

from gpufs import O_GWRONCE, O_RDONLY, gappend, gappend_lane, gclose, gopen, gprefetch, gread, gread_row, gwrite

MULTIPLIER = 0x2545F4914F6CDD1D  # Odd, so multiplying by it modulo 2**64 loses nothing.


@cuda.jit
def read_rows(fs: Any, fd: int, order: Any, out: Any) -> None:
    """Read row `order[i]` of the file into `out[i]`, a warp a row."""
    for row in range(cuda.grid(1) // 32, order.size, cuda.gridsize(1) // 32):
        gread(fs, fd, out[row], order[row] * out.shape[1] * 8)


@cuda.jit
def read_and_compute(fs: Any, fd: int, order: Any, out: Any, turns: int, prefetches: bool, sums: Any) -> None:
    """One warp reads rows as `read_rows` does, and computes for so many turns on each."""
    row_bytes, total = out.shape[1] * 8, 0
    for row in range(order.size):
        gread(fs, fd, out[row], order[row] * row_bytes)
        if prefetches and row + 1 < order.size:
            gprefetch(fs, fd, order[row + 1] * row_bytes, row_bytes)
        total += out[row, cuda.laneid]
        for _ in range(turns):
            total = (total ^ total >> 7) * MULTIPLIER
    sums[cuda.laneid] = total


@cuda.jit
def read_a_row_each(fs: Any, table: Any, ids: Any, out: Any) -> None:
    """Gather rows as a user would, a lane a row."""
    i = cuda.grid(1)
    if i < ids.size:
        gread_row(fs, table, ids[i], out[i])


@cuda.jit(device=True)
def chain_modulus(rows: int, step: Any, lane: Any) -> Any:
    """A lane's next id is its row's last word modulo this. It varies, so that chains neither meet nor loop."""
    return rows - 1 - 2 * (step + lane)


@cuda.jit
def follow_chain(fs: Any, table: Any, rows: int, first_ids: Any, out: Any) -> None:
    """One warp fills `out`, a row a lane at each step. What a step reads decides what the next one reads."""
    lane = cuda.laneid
    row = first_ids[lane]
    for step in range(out.shape[0] // 32):
        gread_row(fs, table, row, out[step * 32 + lane])
        cuda.syncwarp()
        row = out[step * 32 + lane, out.shape[1] - 1] % chain_modulus(rows, step, lane)


@cuda.jit
def open_and_read(fs: Any, names: Any, out: Any) -> None:
    """Read the start of file `names[i]` into `out[i]`."""
    for row in range(cuda.grid(1) // 32, names.shape[0], cuda.gridsize(1) // 32):
        fd = gopen(fs, names[row], O_RDONLY)
        gread(fs, fd, out[row], 0)
        gclose(fs, fd)


@cuda.jit
def write_rows(fs: Any, fd: int, order: Any, rows: Any) -> None:
    for row in range(cuda.grid(1) // 32, order.size, cuda.gridsize(1) // 32):
        gwrite(fs, fd, rows[row], order[row] * rows.shape[1] * 8)


@cuda.jit
def open_and_write(fs: Any, names: Any, rows: Any, count: int) -> None:
    """Every warp opens the first name, writes its share of the first `count` rows, and closes it."""
    fd = gopen(fs, names[0], O_GWRONCE)
    for row in range(cuda.grid(1) // 32, count, cuda.gridsize(1) // 32):
        gwrite(fs, fd, rows[row], row * rows.shape[1] * 8)
    gclose(fs, fd)


@cuda.jit
def append_by_lanes(fs: Any, fd: int, records: Any) -> None:
    for index in range(cuda.grid(1), len(records), cuda.gridsize(1)):
        gappend_lane(fs, fd, records[index])


@cuda.jit
def append_in_turns(fs: Any, fd: int, records: Any) -> None:
    """The same by a warp call, which the lanes make together for each one's record."""
    for first in range(cuda.grid(1) - cuda.laneid, len(records), cuda.gridsize(1)):
        for index in range(first, min(first + 32, len(records))):
            gappend(fs, fd, records[index])


@cuda.jit
def fill(order: Any, out: Any, salt: int) -> None:
    """Store the words of the file's row `order[i]`, plus `salt`, in `out[i]`."""
    width = out.shape[1]
    for row in range(cuda.grid(1) // 32, order.size, cuda.gridsize(1) // 32):
        for column in range(cuda.laneid, width, 32):
            out[row, column] = (order[row] * width + column + 1) * MULTIPLIER + salt


@cuda.jit
def count_wrong(order: Any, out: Any, salt: int, wrong: Any) -> None:
    """Count the words of `out` that differ from what `fill` would store, and zero them all."""
    width = out.shape[1]
    for row in range(cuda.grid(1) // 32, order.size, cuda.gridsize(1) // 32):
        for column in range(cuda.laneid, width, 32):
            if out[row, column] != (order[row] * width + column + 1) * MULTIPLIER + salt:
                cuda.atomic.add(wrong, 0, 1)
            out[row, column] = 0


@cuda.jit
def chase_pinned(pages: Any, steps: int, out: Any) -> None:
    """One warp loads whole pages of host memory, each chosen by the one before. Every word holds the next page."""
    page = 0
    for _ in range(steps):
        total = 0
        for column in range(16):
            total += pages[page, column * 32 + cuda.laneid]
        page = total // 16
    out[0] = page
