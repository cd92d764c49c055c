"""Sum bags of a file's rows in a PyTorch extension that nvcc built. Run as a program, it checks that against PyTorch.

python setup.py build_ext --inplace && python pooled.py
"""

import os
import sys
import tempfile

import numpy as np
import torch

import gpufs

import pooled_cuda  # isort: skip  # It needs the libraries that importing PyTorch loads.

ROWS = 20_000
SHAPES = [(4096, 50, 64), (1001, 7, 3), (65, 33, 1000), (3, 0, 8), (0, 4, 8)]  # Bags, ids in each, and a row's width.


def pool(table: gpufs.Array, ids: torch.Tensor) -> torch.Tensor:
    """Return `table[ids].sum(1)` for a 2-D float32 table, with no gradient. Ids count from 0.

    It only queues a kernel on the current stream. `fs.synchronize()` raises its errors, such as an id out of range.
    """
    return pooled_cuda.pool(gpufs.to_cpp(table), ids, table.shape[1])


def matches_pytorch(fs: gpufs.Mount, bags: int, bag_size: int, width: int) -> bool:
    weights = torch.randint(-1000, 1000, (ROWS, width)).float()  # Sums of these are exact in any order.
    name = f"table-{bags}.npy"
    np.save(os.path.join(fs.root, name), weights.numpy())
    ids = torch.randint(ROWS, (bags, bag_size))
    with fs.array(name) as table:
        cold, warm = pool(table, ids.cuda()), pool(table, ids.cuda())
        fs.synchronize()
    expected = weights[ids].sum(1)
    is_right = torch.equal(cold.cpu(), expected) and torch.equal(warm.cpu(), expected)
    print(f"{bags} bags of {bag_size} rows of {width} floats: {'ok' if is_right else 'FAILED'}")
    return is_right


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, gpufs.mount(folder, cache_size="4MiB", device=0) as fs:
        results = [matches_pytorch(fs, *shape) for shape in SHAPES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
