"""Sizes as users write them."""

from gpufs.units import parse_size


def test_sizes_may_be_text():
    sizes = {"4GiB": 4 << 30, "1.5 MiB": 3 << 19, "2g": 2 << 30, "3MB": 3_000_000, "512": 512, "512 B": 512, 1e6: 10**6}
    assert {text: parse_size("size", text) for text in sizes} == sizes
