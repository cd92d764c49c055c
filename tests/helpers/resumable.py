"""A small training run that can be saved and resumed, and real processes to run it in."""

import datetime
import errno
import multiprocessing
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed
from support import ON_GPU, ThreadedServer, to_numpy

import gpufs
import gpufs.torch
from gpufs.api import copies, devices
from gpufs.torch.checkpoints import restore, snapshot
from gpufs.torch.claims import claim
from rpc_server.stores.local import LocalStore

TABLE = np.random.default_rng(0).random((12, 4), np.float32)


class Run:
    def __init__(self, fs, folder="."):
        self.fs, self.folder = fs, Path(fs.root, folder)
        self.array = fs.array(f"{folder}/t.npy", mode="r+")
        self.device = "cpu" if fs.device == "sim" else fs.device
        torch.manual_seed(0)
        layers = gpufs.torch.Embedding(self.array, trainable=True), torch.nn.Linear(4, 2)
        self.model = torch.nn.Sequential(*layers).to(self.device)
        self.sparse, self.dense = gpufs.torch.SparseAdam(self.model, 0.1), torch.optim.Adam(layers[1].parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.sparse, 0.9)
        self.generator, self.progress = torch.Generator().manual_seed(1), {"step": 0}
        self.objects = self.model, self.sparse, self.dense, self.schedule, self.generator, self.progress

    def train_to(self, end):
        while self.progress["step"] < end:
            ids = torch.randint(len(self.array), (6,), generator=self.generator)
            self.model(ids.to(self.device)).square().sum().backward()
            for optimizer in self.sparse, self.dense:
                optimizer.step()
                optimizer.zero_grad()
            self.schedule.step()
            self.progress["step"] += 1
        return self

    def scribble(self, step):
        """Change each kind of state, in less time than the simulator takes to train."""
        for array in self.array, *(each for each in self.sparse._stored().values() if len(each) > 1):
            array._file.write(TABLE + step, array._layout.offset)
        torch.nn.init.constant_(self.model[1].weight, step)
        self.progress["step"] = step
        return self

    def save(self):
        snapshot(self.folder / "saved", *self.objects)
        return self

    def resume(self):
        restore(self.folder / "saved", *self.objects)
        return self

    def everything(self):
        """The bytes of the table's and the optimizer's files, and of the dense state."""
        self.fs.flush()
        files = {path.name: path.read_bytes() for path in self.folder.glob("t.npy*")}
        dense = [*self.model[1].parameters(), *(each["exp_avg_sq"] for each in self.dense.state.values())]
        tensors = [each.detach().cpu().numpy().tobytes() for each in (*dense, self.generator.get_state())]
        return files, tensors, self.sparse.param_groups[0]["lr"], dict(self.progress)


def make_table(folder):
    folder.mkdir(exist_ok=True)
    np.save(folder / "t.npy", TABLE)


def in_processes(work, *argument_lists):
    """Run work at once in a process for each list of arguments, and return their exit codes.

    They are forks where that can be, which spares each the seconds of importing PyTorch.
    """
    context = multiprocessing.get_context("spawn" if ON_GPU else "fork")
    processes = [context.Process(target=work, args=arguments) for arguments in argument_lists]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def _mount(root):
    torch.set_num_threads(1)
    if not ON_GPU:
        devices.PrivateServer = lambda *arguments: ThreadedServer(*arguments, LocalStore)
    return gpufs.mount(root, cache_size=1 << 20, workers=1)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def train_and_die(root, folder, in_a_restore):
    run = Run(_mount(root), folder).train_to(1).save().train_to(2)
    run.array.fsync()
    if in_a_restore:
        copy = copies.copy
        copies.copy = lambda source, target, length: (copy(source, target, length // 2), _die())
        run.resume()
    run.train_to(3)
    _die()


def be_a_rank(root, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", f"file://{root}/meeting", timeout, 2, rank)
    with _mount(root) as fs:
        _check_claims(fs, rank)
        _check_checkpoints(fs, rank)
    torch.distributed.destroy_process_group()


def _check_claims(fs, rank):
    array, world = fs.array("t.npy", mode="r+"), torch.distributed.group.WORLD
    with mock.patch("gpufs.torch.claims._PATIENCE_S", 0):
        lone = claim(array) if rank == 1 else None
        torch.distributed.barrier()
        for group in [world] if rank == 1 else [None, world]:
            with pytest.raises(OSError, match="is training these rows") as caught:
                claim(array, group)
            assert caught.value.errno == errno.EBUSY
        if lone:
            lone.close()
        held = claim(array, world)
        if rank == 0:  # The other rank's claim alone keeps strangers out, and lets the group in again.
            held.close()
            with pytest.raises(OSError, match="another process"):
                claim(array)
        claim(array, world).close()
        held.close()
    array.close()


def _check_checkpoints(fs, rank):
    def everything():
        fs.flush()
        torch.distributed.barrier()
        found = run.everything()
        torch.distributed.barrier()
        return found

    run = Run(fs)
    run.generator.manual_seed(rank)
    run.train_to(1).save().train_to(2)
    wanted = everything()
    cached = to_numpy(run.array[:])
    assert not np.array_equal(to_numpy(run.resume().array[:]), cached)
    torch.distributed.barrier()
    run.array[rank::2] = 9  # Dirty rows, which must not land after the restore.
    run.resume().train_to(2)
    assert everything() == wanted

    failing = mock.Mock(side_effect=OSError(errno.ENOSPC, "full")) if rank == 1 else copies.copy
    with mock.patch.object(copies, "copy", failing):
        for call in run.save, run.resume:
            with pytest.raises(OSError, match="full"):
                call()
    with pytest.raises(OSError, match="has not finished"):
        run.array[0]
    assert run.resume().progress == {"step": 1}
    snapshot(run.folder / "table", run.model[0], run.sparse)
    with pytest.raises(ValueError, match="same folder"):
        snapshot(run.folder / f"of-{rank}", run.model)
