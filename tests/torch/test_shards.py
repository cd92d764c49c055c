"""Tables whose rows are shared among real processes. The checks themselves are in `helpers/sharded.py`."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from sharded import CHECKS
from support import environment, sampled
from twins import Twins, step, tensor

from gpufs.torch import Embedding


@pytest.mark.parametrize("world", sampled([2, 3], [2]))
def test_ranks_share_a_table(mount, tmp_path, world):
    command = [sys.executable, "-W", "ignore", "-m", "sharded", tmp_path, str(world)]
    subprocess.run(command, env=environment(GLOO_SOCKET_IFNAME="lo"), check=True)
    assert [len(list(tmp_path.glob(f"{check.__name__}-*"))) for check in CHECKS] == [world] * len(CHECKS)


@pytest.mark.gpu
def test_rows_and_gradients_pass_through_nccl(fs, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0, device_id=torch.device("cuda", 0))
    try:
        twins = Twins(fs)
        twins.ours = Embedding(
            fs.array("table.bin", mode="r+", dtype="float32", shape=(50, 6)), trainable=True, group=dist.group.WORLD
        )
        for ids in (tensor([4, 4, 9]), tensor([4])[:0]):
            twins.backward(ids)
            step(*twins.optimizers())
        twins.assert_equal()
    finally:
        dist.destroy_process_group()
