"""What a forked child, such as a data loader's worker, is told by the objects that it inherited."""

import gc
import multiprocessing

import numpy as np
from common_kernels import read_by_name


def in_a_child(calls):
    """What each call raised, by its name."""

    def attempt():
        gc.disable()  # It must free none of the parent's CUDA objects.
        errors = dict.fromkeys(calls, "nothing")
        for name, call in calls.items():
            try:
                call()
            except Exception as error:
                errors[name] = repr(error)
        theirs.send(errors)

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=attempt)
    child.start()
    try:
        assert ours.poll(60)
        return ours.recv()
    finally:
        child.kill()
        child.join()


def test_a_child_is_told_of_the_fork_and_leaves_the_parents_dirty_bytes_alone(mount, tmp_path):
    fs = mount(seed=0)
    with fs.array("rows", mode="w+", dtype=np.uint8, shape=(2,)) as array, fs.open("rows") as file:
        array[:] = 1, 2
        refused = {
            "launch": lambda: read_by_name(fs, ["rows"], 2),
            "open": lambda: fs.open("rows"),
            "flush": fs.flush,
            "size": lambda: file.size,
            "fd": lambda: file.fd,
            "read": lambda: file.read(np.zeros(2, np.uint8)),
            "argument": lambda: int(array),
            "gather": lambda: array[0],
            "scatter": lambda: array.scatter([0], [9]),
        }
        errors = in_a_child(refused | {"close": lambda: (file.close(), array.close(), fs.close())})
        assert {name: error for name, error in errors.items() if "after a fork" not in error} == {"close": "nothing"}
        assert (tmp_path / "rows").read_bytes() == bytes(2)
    assert (tmp_path / "rows").read_bytes() == b"\1\2"
