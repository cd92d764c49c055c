"""Look up n-gram embeddings in one Triton kernel, which hashes the n-grams, reads their FP8 rows and scales them.

Each head hashes the last two or three tokens to a row of its own part of the table, so the ids never reach memory. The
table stays in its file. It needs a GPU of compute capability 8.9 or more, PyTorch, Triton and safetensors.
"""

import argparse
import sys

import common

import gpufs

try:
    import torch
    import triton
    import triton.language as tl
    from safetensors import SafetensorError
    from safetensors.torch import load_file, save_file

    from gpufs.triton import gread_row
except ModuleNotFoundError as error:
    print(f"ngram: {error}; run `pip install torch triton safetensors`", file=sys.stderr)
    sys.exit(2)

LONGEST = tl.constexpr(3)  # The tokens of an n-gram. Heads take turns at each length from 2.
BLOCK, TILE = 256, 32  # The rows that a program reads together, and those that it scales at a time.
VOCABULARY = 50_000


@triton.jit
def look_up(  # type: ignore[no-untyped-def]
    fs, weight, scale, tokens, multipliers, rows, scales, out, count, slots,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Fill `count` rows of `out`, one for each token and head. `rows` and `scales` are scratch memory."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    at = first + tl.arange(0, BLOCK)
    token, head = at // HEADS, at % HEADS
    mixed = tl.zeros((BLOCK,), tl.int64)
    for back in tl.static_range(LONGEST):
        is_part = (at < count) & (back <= token) & (back < 2 + head % (LONGEST - 1))
        mixed ^= tl.load(tokens + token - back, is_part, other=0) * tl.load(multipliers + head * LONGEST + back)
    ids = head * slots + mixed % slots

    gread_row(fs, weight, ids, rows + at * WIDTH, WIDTH, mask=at < count)
    gread_row(fs, scale, ids, scales + at, 4, mask=at < count)

    columns = tl.arange(0, COLUMNS)
    for start in range(0, BLOCK, TILE):
        some = first + start + tl.arange(0, TILE)[:, None]
        is_there = (some < count) & (columns < WIDTH)
        values = tl.load(rows + some * WIDTH + columns, is_there).to(tl.float32) * tl.load(scales + some, some < count)
        tl.store(out + some * WIDTH + columns, values.to(tl.bfloat16), is_there)


def embed(
    fs: gpufs.Mount, weight: gpufs.Array, scale: gpufs.Array, tokens: torch.Tensor, multipliers: torch.Tensor
) -> torch.Tensor:
    """Queue the look-up, and return its bfloat16 result, of the shape (tokens, heads, width)."""
    heads, width = len(multipliers), weight.shape[1]
    count, slots = len(tokens) * heads, len(weight) // heads
    out = tokens.new_empty((len(tokens), heads, width), dtype=torch.bfloat16)
    rows, scales = torch.empty_like(out, dtype=torch.float8_e4m3fn), tokens.new_empty(count, dtype=torch.float32)
    sizes = heads, width, triton.next_power_of_2(width), BLOCK, TILE
    look_up[(triton.cdiv(count, BLOCK),)](
        fs, weight, scale, tokens, multipliers, rows, scales, out, count, slots, *sizes
    )
    return out


def reference(table: dict[str, torch.Tensor], tokens: torch.Tensor, multipliers: torch.Tensor) -> torch.Tensor:
    """The same in PyTorch, on the host."""
    slots, found = len(table["weight"]) // len(multipliers), []
    for head, factors in enumerate(multipliers):
        mixed = torch.zeros_like(tokens)
        for back in range(2 + head % (LONGEST.value - 1)):
            mixed ^= torch.nn.functional.pad(tokens, (back, 0))[: len(tokens)] * factors[back]
        ids = head * slots + mixed % slots
        rows = table["weight"].view(torch.uint8)[ids].view(torch.float8_e4m3fn)
        found.append((rows.float() * table["scale"][ids, None]).bfloat16())
    return torch.stack(found, 1)


def random_table(path: str, rows: int, width: int) -> str:
    codes = torch.randint(255, (rows, width), dtype=torch.uint8)
    codes[codes == 127] = 0  # That and 255 are NaNs.
    save_file({"weight": codes.view(torch.float8_e4m3fn), "scale": torch.rand(rows) / 448}, path)
    return path


def load_table(path: str, heads: int) -> dict[str, torch.Tensor]:
    try:
        table = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from None
    weight, scale = table.get("weight", torch.empty(0)), table.get("scale", torch.empty(0))
    if (weight.dtype, weight.ndim, scale.dtype, scale.shape) != (
        torch.float8_e4m3fn,
        2,
        torch.float32,
        weight.shape[:1],
    ):
        raise ValueError(f'{path} must hold a 2-D float8_e4m3fn "weight", and a float32 "scale" for each of its rows')
    if len(weight) < heads or not weight.numel():
        raise ValueError(f"{path} must hold a row for each of the {heads} heads, at the least")
    return table


def run(options: argparse.Namespace, folder: str) -> bool:
    if options.simulated:
        raise ValueError("Triton kernels need a GPU")
    torch.manual_seed(0)
    path = options.table or random_table(f"{folder}/table.safetensors", options.rows, options.width)
    table = load_table(path, options.heads)
    tokens = (VOCABULARY ** torch.rand(options.tokens)).long()  # About Zipf's law.
    multipliers = torch.randint(1 << 30, (options.heads, LONGEST.value)) * 2 + 1
    with common.mount(options, table["weight"]) as fs:
        device = common.torch_device(fs)
        if torch.cuda.get_device_capability(device) < (8, 9):
            raise ValueError("Triton has float8_e4m3fn only from compute capability 8.9")
        weight, scale = (
            fs.array(common.in_mount(path), name, **common.WAYS[options.way]) for name in ("weight", "scale")
        )
        print(f"table: {weight.shape[0]:,} x {weight.shape[1]:,}; {len(tokens):,} tokens, {options.heads} heads")
        out = embed(fs, weight, scale, tokens.to(device), multipliers.to(device))
        fs.synchronize()  # It raises what the kernel's calls met.
    is_right = torch.allclose(out.cpu(), reference(table, tokens, multipliers), rtol=0, atol=0, equal_nan=True)
    return common.verdict(f"gpufs, {options.way}", is_right)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("ngram", description=__doc__)
    parser.add_argument("table", nargs="?", help='a safetensors file of "weight" and "scale" (default: a random one)')
    return common.main(
        run,
        parser,
        argv,
        way="cache",
        rows=(4096, 4_000_000, "rows of the random table"),
        width=(128, 128, "its columns"),
        heads=(8, 8, "rows for each token"),
        tokens=(64, 32_768, "tokens to look up"),
    )


if __name__ == "__main__":
    sys.exit(main())
