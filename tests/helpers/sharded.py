"""The ranks of `test_shards`: `python -m sharded FOLDER WORLD`.

Every rank also trains PyTorch's own table on all the ranks' batches, and compares. Each check leaves a file.
"""

import datetime
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import ON_GPU
from twins import DEVICE, in_file, randn, skewed_ids, step, tensor

import gpufs
from gpufs.torch import SGD, Adagrad, Embedding, EmbeddingBag, SparseAdam, shards

ROWS, WIDTH = 30, 4


def shared_array(fs, name, values):
    if dist.get_rank() == 0:
        values.cpu().view(torch.uint8).numpy().tofile(f"{fs.root}/{name}")
    dist.barrier()
    return fs.array(name, mode="r+", dtype=str(values.dtype).removeprefix("torch."), shape=values.shape)


def in_shared_file(fs, array):
    fs.flush()
    dist.barrier()
    rows = in_file(fs, array)
    dist.barrier()
    return rows


def steps_equal_one_process_with_the_mean_gradient(fs, rank, world):
    first = randn(ROWS, WIDTH)
    array = shared_array(fs, "bags", first)
    ours = EmbeddingBag(array, trainable=True, padding_idx=3)
    theirs = torch.nn.EmbeddingBag.from_pretrained(first.clone(), freeze=False, sparse=True, padding_idx=3)
    optimizers = SparseAdam(ours, 0.1, eps=0.1), torch.optim.SparseAdam(theirs.parameters(), 0.1, eps=0.1)
    for turn in range(2):
        for each in range(world):
            count = 0 if (turn, each) == (1, 0) else 20 + each
            bags, values = (
                (skewed_ids(ROWS, count, seed=each + turn), tensor([0, count // 3])),
                randn(2, WIDTH, seed=each),
            )
            (expected := theirs(*bags)).backward(values / world)
            if each == rank:
                torch.testing.assert_close(result := ours(*bags), expected)
                if count:  # Otherwise this rank has no gradient, and others have one for its rows.
                    result.backward(values)
        step(*optimizers)
    step(*optimizers)
    assert optimizers[0].state_dict()["state"][0]["step"] == 2
    torch.testing.assert_close(in_shared_file(fs, array), theirs.weight.detach())


def each_rank_reads_only_its_own_rows(fs, rank, world):
    first = randn(ROWS, 64).bfloat16()
    module = Embedding(shared_array(fs, "frozen", first), group=dist.group.WORLD)
    ids, before = torch.arange(ROWS, device=DEVICE).repeat(2, 1), fs.stats()
    module.prefetch(ids)
    fs.synchronize()
    assert torch.equal(module(ids), first[ids])
    fs.synchronize()
    assert fs.stats().misses == before.misses
    assert fs.stats().read_ahead - before.read_ahead == pytest.approx(ROWS / world, abs=2)


def a_bad_id_raises_on_every_rank_and_the_run_goes_on(fs, rank, world):
    module = Embedding(shared_array(fs, "bad", randn(ROWS, WIDTH)), trainable=True)
    for bad, message in ((-1, "negative"), (ROWS, f"no row {ROWS}")):
        with pytest.raises(IndexError, match=message if rank == 1 else "rank 1"):
            module(tensor([2, bad if rank == 1 else 3]))
    assert torch.equal(module(tensor(rank)), randn(ROWS, WIDTH)[rank])
    with pytest.raises(ValueError, match="same group"):
        Embedding(module._table.array, group=dist.new_group())


def ddp_and_a_grad_scaler_keep_the_ranks_alike(fs, rank, world):
    array = shared_array(fs, "ddp", torch.zeros(ROWS, WIDTH))
    model = torch.nn.Sequential(Embedding(array, trainable=True), torch.nn.Linear(WIDTH, 1, device=DEVICE))
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, scaler = SGD(wrapped, 1.0), torch.amp.GradScaler(DEVICE)
    for loss_factor in (float("inf") if rank else 1, 1):
        with wrapped.no_sync():
            scaler.scale(wrapped(tensor(rank))).backward()
        scaler.scale(wrapped(tensor(9)) * loss_factor).backward()
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    expected = torch.zeros(ROWS, WIDTH, device=DEVICE)
    expected[:world], expected[9] = -model[1].weight / world, -model[1].weight
    torch.testing.assert_close(in_shared_file(fs, array), expected)


def a_rank_with_no_gradient_follows_the_scaler(fs, rank, world):
    array = shared_array(fs, "idle", torch.zeros(4, WIDTH))
    module, scaler = Embedding(array, trainable=True), torch.amp.GradScaler(DEVICE)
    optimizer = SGD(module, world)
    for _ in range(2):
        loss = scaler.scale(module(tensor([0, 1, 2, 3])).sum())
        if rank == 0:
            loss.backward()
        scaler.step(optimizer)
        scaler.update()
        module.zero_grad()
    torch.testing.assert_close(in_shared_file(fs, array), torch.full((4, WIDTH), -2.0, device=DEVICE))


def machines_never_share_a_page(fs, rank, world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "machine_id", lambda: str(rank))
        array = shared_array(fs, "paged", torch.zeros(8192, 3, dtype=torch.float16))
        module = Embedding(array, trainable=True)
        if rank == 0:
            np.save(f"{fs.root}/unaligned.npy", np.zeros((ROWS, WIDTH), np.float32))
        dist.barrier()
        with pytest.raises(ValueError, match="two machines"):
            Embedding(fs.array("unaligned.npy", mode="r+"), trainable=True)
    owners = module._table.shards.owners_of(torch.arange(8192))
    seams = owners.diff().nonzero() + 1
    assert len(owners.unique()) == world and not (seams * 6 % 4096).any() and not (seams * 4 % 4096).any()
    module(tensor([0, 2048, 8191])).sum().backward()
    step(Adagrad(module, 1.0, rowwise=True))
    assert in_shared_file(fs, array).sum(1).nonzero().flatten().tolist() == [0, 2048, 8191]


def ranks_with_different_files_are_refused(fs, rank, world):
    with (
        fs.array(f"own-{rank}", mode="w+", dtype="float32", shape=(ROWS, WIDTH)) as array,
        pytest.raises(ValueError, match="one file"),
    ):
        Embedding(array, trainable=True)


CHECKS = [
    steps_equal_one_process_with_the_mean_gradient,
    each_rank_reads_only_its_own_rows,
    a_bad_id_raises_on_every_rank_and_the_run_goes_on,
    ddp_and_a_grad_scaler_keep_the_ranks_alike,
    a_rank_with_no_gradient_follows_the_scaler,
    machines_never_share_a_page,
    ranks_with_different_files_are_refused,
]


def be_a_rank(rank, folder, world):
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, world, rank)
    with gpufs.mount(folder, cache_size="4MiB", workers=1, device=None if ON_GPU else "sim") as fs:
        for check in CHECKS:
            check(fs, rank, world)
            (folder / f"{check.__name__}-{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    world, method = int(sys.argv[2]), "spawn" if ON_GPU else "fork"  # A fork saves seconds of imports.
    torch.multiprocessing.start_processes(be_a_rank, (Path(sys.argv[1]), world), world, start_method=method)
