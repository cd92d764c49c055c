"""Tensors of every kind that a checkpoint holds, and comparing them bit for bit."""

import torch
from support import ON_GPU

DEVICES = ["cpu", "cuda"] if ON_GPU else ["cpu"]
DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "complex64"),
        *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
    )
]


def random_tensor(shape, dtype=torch.float32, seed=0):
    count, generator = torch.Size(shape).numel(), torch.Generator().manual_seed(seed)
    data = torch.randint(2 if dtype == torch.bool else 256, (8 + count * dtype.itemsize,), generator=generator)
    return data.to(torch.uint8)[: count * dtype.itemsize].clone().view(dtype).reshape(shape)


def every_kind():
    shapes = (3, 5), (), (0, 4), (7,)
    return {
        f"{dtype}.{len(shape)}.{0 in shape}": random_tensor(shape, dtype, seed)
        for seed, dtype in enumerate(DTYPES)
        for shape in shapes
    }


def views(device="cpu"):
    """Tensors that share one storage, in orders other than C's too."""
    base = torch.arange(2 * 30 * 40, dtype=torch.float32, device=device).reshape(2, 30, 40)
    return {
        "base": base,
        "tied": base,
        "row": base[1, 3],
        "transposed": base[0].T,
        "columns": base[0, :, 3:9],
        "steps": base[:, ::3, ::2],
        "one": base[0, :1, 5],
        "expanded": base[0, 0].expand(3, 40),
    }


def layers(count, seed=0, shape=(10, 25)):
    return {f"layer.{index}": random_tensor(shape, seed=1000 * seed + index) for index in range(count)}


def summary(tensors):
    """What must be equal of two dicts of tensors."""

    def bits(tensor):
        tensor = tensor.detach().resolve_conj().resolve_neg()  # A strided copy from a GPU would apply these twice.
        tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
        flat.view(tensor.shape).copy_(tensor)
        return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""

    return {name: (tensor.dtype, tuple(tensor.shape), bits(tensor)) for name, tensor in tensors.items()}
