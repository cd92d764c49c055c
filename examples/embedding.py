"""A PyTorch embedding whose table stays in a .safetensors file, captured in a CUDA graph with a little model after it.

Each replay reads new ids, and its misses go to the file with no call from the host. The scores are checked against
those of a gather on the host, and --compare times the two. The simulator has no graphs, so there the same modules are
simply called. It needs PyTorch and safetensors.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import common
import numpy as np

import gpufs

try:
    import torch
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import save_file
    from torch import nn

    from gpufs.torch import Embedding
except ModuleNotFoundError as error:
    print(f"embedding: {error}; run `pip install torch safetensors`", file=sys.stderr)
    sys.exit(2)

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
HIDDEN, CLASSES = 128, 8
TOLERANCE = 1e-3
RUNS = 5

Step = Callable[[torch.Tensor], torch.Tensor]  # From ids to scores, which the next step overwrites.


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


def serve(step: Step, all_ids: torch.Tensor) -> torch.Tensor:
    return torch.stack([step(ids).clone() for ids in all_ids])


def from_the_file(table: gpufs.Array, model: nn.Module, first_ids: torch.Tensor) -> Step:
    """A step that is one graph, with the lookup in it."""
    embedding, ids = Embedding(table), first_ids.clone()
    replay = captured(lambda ids: model(embedding(ids).float()), ids)

    def step(new_ids: torch.Tensor) -> torch.Tensor:
        ids.copy_(new_ids)
        return replay()

    return step


def by_the_host(weight: torch.Tensor, model: nn.Module, first_ids: torch.Tensor) -> Step:
    """The step without gpufs: the host waits for the ids, and gathers their rows. Only the model can be a graph."""
    ids = torch.empty(len(first_ids), dtype=torch.int64, pin_memory=first_ids.is_cuda)
    staged = torch.empty(len(ids), weight.shape[1], dtype=weight.dtype, pin_memory=first_ids.is_cuda)
    rows = torch.zeros_like(staged, device=first_ids.device)
    replay = captured(lambda rows: model(rows.float()), rows)
    source, target = weight.view(torch.uint8), staged.view(torch.uint8)  # More elements get more threads.

    def step(new_ids: torch.Tensor) -> torch.Tensor:
        ids.copy_(new_ids)  # It waits for the stream, so `staged` is free as well.
        torch.index_select(source, 0, ids, out=target)
        rows.copy_(staged, non_blocking=True)
        return replay()

    return step


def compare(fs: gpufs.Mount, ours: Step, theirs: Step, all_ids: torch.Tensor) -> None:
    """Time both: ours with a cold cache at each run, and the host's with its best number of threads."""

    def microseconds(step: Step) -> float:
        seconds = []
        for _ in range(RUNS):
            fs.invalidate()
            fs.synchronize()
            started = time.perf_counter()
            serve(step, all_ids)
            fs.synchronize()
            seconds.append(time.perf_counter() - started)
        return statistics.median(seconds) / len(all_ids) * 1e6

    our_time, by_threads = microseconds(ours), {}
    for threads in sorted({min(count, common.CPUS) for count in (1, 4, 8, 12, 16, common.CPUS)}):
        torch.set_num_threads(threads)
        by_threads[threads] = microseconds(theirs)
    threads = min(by_threads, key=by_threads.__getitem__)
    print(f"a step: gpufs {our_time:,.0f} us; host gather {by_threads[threads]:,.0f} us, on {threads} threads")
    print(f"speed: {by_threads[threads] / our_time:.2f} times the host gather's, by the medians of {RUNS} runs")


def run(options: argparse.Namespace, folder: str) -> bool:
    if options.compare and options.simulated:
        raise ValueError("--compare needs a GPU, since the simulator's speed says nothing about one")
    torch.manual_seed(0)
    path = options.table or make_table(f"{folder}/table.safetensors", options.rows, options.width, options.dtype)
    weight = load_table(path, options.name)
    all_ids, width = load_ids(options, len(weight)), weight.shape[1]
    print(f"table: {len(weight):,} x {width:,} of {weight.dtype}, {weight.nbytes:,} bytes")
    print(f"work: {len(all_ids):,} steps of {all_ids.shape[1]:,} ids")

    with (
        gpufs.mount("/", cache_size=options.cache_size, readonly=True, device=options.device) as fs,
        fs.array(common.in_mount(path), options.name, **common.WAYS[options.way]) as table,
    ):
        device = common.torch_device(fs)
        model = nn.Sequential(nn.Linear(width, HIDDEN, bias=False), nn.ReLU(), nn.Linear(HIDDEN, CLASSES, bias=False))
        model.requires_grad_(False).to(device)
        all_ids = all_ids.to(device)
        ours, theirs = from_the_file(table, model, all_ids[0]), by_the_host(weight, model, all_ids[0])
        scores, expected = serve(ours, all_ids), serve(theirs, all_ids)
        fs.synchronize()  # Raises the errors of the replays.
        allowed = TOLERANCE * expected.nan_to_num(0, 0, 0).abs().mean().item()
        is_right = torch.allclose(scores, expected, TOLERANCE, allowed, equal_nan=True)
        if is_right and options.compare:
            compare(fs, ours, theirs, all_ids)
    return common.verdict(f"gpufs, {options.way}", is_right)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("embedding", description=__doc__)
    parser.add_argument("table", nargs="?", help="a .safetensors file (default: a temporary, random one)")
    parser.add_argument("--name", help="the tensor, if the file has several")
    parser.add_argument("--ids", metavar="FILE", help="a 2-D .npy with a row of ids for each step (default: random)")
    parser.add_argument("--dtype", choices=DTYPES, default="float16", help="of the random table (default: float16)")
    parser.add_argument("--compare", action="store_true", help="time it beside the gather on the host")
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
