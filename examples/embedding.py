"""A PyTorch embedding whose table stays in a .safetensors file, captured in a CUDA graph with a little model after it.

Each replay reads new ids, and its misses go to the file with no call from the host.
The simulator has no graphs, so there the same modules are simply called. It needs PyTorch and safetensors.
"""

import argparse
import sys
from collections.abc import Callable

import common
import numpy as np

import gpufs

try:
    import torch
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import save_file
    from torch import nn
except ModuleNotFoundError as error:
    print(f"embedding: {error}; run `pip install torch safetensors`", file=sys.stderr)
    sys.exit(2)

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
HIDDEN, CLASSES = 128, 8
TOLERANCE = 1e-3


class FileEmbedding(nn.Module):
    """A frozen `nn.Embedding` over `fs.array(...)`. A bad id gives zeros, and `fs.synchronize()` raises IndexError."""

    def __init__(self, table: gpufs.Array) -> None:
        super().__init__()
        self.table, self.dtype = table, DTYPES[table.dtype.name]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        out = torch.empty((*ids.shape, self.table.shape[1]), dtype=self.dtype, device=ids.device)
        return self.table.gather(ids.contiguous(), out)  # On PyTorch's current stream, with no wait.


def captured(module: Callable[[torch.Tensor], torch.Tensor], argument: torch.Tensor) -> Callable[[], torch.Tensor]:
    """A function that gives `module` of what `argument` then holds. The next call overwrites its result."""
    if not argument.is_cuda:
        return lambda: module(argument)
    module(argument)  # Libraries set themselves up at their first call, which a graph cannot hold.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = module(argument)

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


def make_table(path: str, rows: int, width: int, dtype: str) -> str:
    table = torch.randn(rows, width, dtype=DTYPES[dtype], device="cuda" if torch.cuda.is_available() else "cpu")
    save_file({"weight": table.cpu()}, path)
    return path


def load_table(path: str, name: str | None) -> torch.Tensor:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            if name not in names and (name or len(names) != 1):
                raise ValueError(f"--name must pick one of the {len(names)} tensors of {path}, such as {names[:5]}")
            table = file.get_tensor(name or names[0])
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole .safetensors file: {error}") from None
    if table.ndim != 2 or table.dtype not in DTYPES.values() or not table.numel():
        found = f"{table.dtype} of shape {tuple(table.shape)}"
        raise ValueError(f"{path} must hold a 2-D {' or '.join(DTYPES)} tensor that is not empty, and holds {found}")
    return table


def load_ids(options: argparse.Namespace, rows: int) -> torch.Tensor:
    if not options.ids:
        return torch.randint(rows, (options.steps, options.batch))
    ids = common.map_npy(options.ids, 2, "int32", "int64")
    common.check_ids(options.ids, ids, 0, rows)
    return torch.from_numpy(ids.astype(np.int64))


def run(options: argparse.Namespace, folder: str) -> bool:
    torch.manual_seed(0)
    path = options.table or make_table(f"{folder}/table.safetensors", options.rows, options.width, options.dtype)
    weight = load_table(path, options.name)
    all_ids, width = load_ids(options, len(weight)), weight.shape[1]
    print(f"table: {len(weight):,} x {width:,} of {weight.dtype}, {weight.nbytes:,} bytes")
    print(f"work: {len(all_ids):,} steps of {all_ids.shape[1]:,} ids")

    with (
        common.mount(options, weight) as fs,
        fs.array(common.in_mount(path), options.name, **common.WAYS[options.way]) as table,
    ):
        device = "cpu" if fs.device == "sim" else f"cuda:{fs.device}"
        if device != "cpu" and not torch.cuda.is_available():
            raise ValueError("this PyTorch was built without CUDA; install another, or give --device sim")
        common.array_module(fs)  # It makes the mount's GPU the current one.
        model = nn.Sequential(nn.Linear(width, HIDDEN, bias=False), nn.ReLU(), nn.Linear(HIDDEN, CLASSES, bias=False))
        model.requires_grad_(False).to(device)
        embedding, ids = FileEmbedding(table), torch.zeros_like(all_ids[0], device=device)
        step = captured(lambda ids: model(embedding(ids).float()), ids)
        scores = []
        for new_ids in all_ids.to(device):
            ids.copy_(new_ids)
            scores.append(step().clone())
        fs.synchronize()  # Raises the errors of the replays.
    expected = torch.stack([model(nn.functional.embedding(ids, weight).to(device).float()) for ids in all_ids])
    allowed = TOLERANCE * expected.nan_to_num(0, 0, 0).abs().mean().item()
    is_right = torch.allclose(torch.stack(scores), expected, TOLERANCE, allowed, equal_nan=True)
    return common.verdict(f"gpufs, {options.way}", is_right)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("embedding", description=__doc__)
    parser.add_argument("table", nargs="?", help="a .safetensors file (default: a temporary, random one)")
    parser.add_argument("--name", help="the tensor, if the file has several")
    parser.add_argument("--ids", metavar="FILE", help="a 2-D .npy with a row of ids for each step (default: random)")
    parser.add_argument("--dtype", choices=DTYPES, default="float16", help="of the random table (default: float16)")
    return common.main(
        run,
        parser,
        argv,
        way="cache",
        rows=(500, 2_000_000, "rows of the random table"),
        width=(32, 512, "columns of the random table"),
        steps=(3, 200, "batches of random ids"),
        batch=(16, 1024, "ids in each"),
    )


if __name__ == "__main__":
    sys.exit(main())
