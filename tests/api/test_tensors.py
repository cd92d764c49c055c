"""PyTorch's tensors on the CPU, which any mount takes. `test_array_on_gpu` has those on a GPU."""

import numpy as np
import pytest
from support import make_file, to_numpy


@pytest.mark.parametrize("name", ["float32", "int64", "bfloat16", "float8_e4m3fn", "complex64"])
def test_a_tensor_is_read_and_written_as_its_bytes(fs, tmp_path, torch, name):
    data, tensor = make_file(tmp_path / "f", 4800), torch.empty(600, dtype=getattr(torch, name))
    with fs.open("f") as source, fs.open("copy", "w") as copy:
        assert source.read(tensor) == copy.pwrite(tensor).result() == tensor.nbytes
    assert (
        tensor.view(torch.uint8).numpy().tobytes()
        == (tmp_path / "copy").read_bytes()
        == data[: tensor.nbytes].tobytes()
    )


def test_ids_out_and_rows_may_be_tensors(fs, torch):
    rows, out = torch.arange(12.0, requires_grad=True).reshape(4, 3), torch.empty(2, 3)
    with fs.array("t.npy", mode="w+", dtype=torch.float32, shape=(6, 3)) as table:
        table[torch.tensor([5, 0, 2, 1])] = rows
        assert table.gather(torch.tensor([2, -1], dtype=torch.int32), out) is out
        assert out.equal(rows[[2, 0]])
        assert np.array_equal(to_numpy(table[torch.arange(6)[::3]]), [[3, 4, 5], [0, 0, 0]])


def test_a_tensor_whose_memory_is_not_its_values_is_refused(fs, tmp_path, torch):
    with fs.open("f", "w") as file:
        for tensor, error, words in [
            (torch.ones(4, 4).T, ValueError, "contiguous"),
            (torch.ones(4, dtype=torch.complex64).conj(), ValueError, "other sign"),
            (torch.ones(4).to_sparse(), TypeError, "dense"),
        ]:
            with pytest.raises(error, match=words):
                file.write(tensor)
    assert (tmp_path / "f").read_bytes() == b""
