"""The four operations on blocks, against protection information made with ISA-L's CRCs."""

from dataclasses import replace

import isal
import numpy as np
import pytest
from protected import WIDTHS, Scattered, any_guard, interleaved, on_device, pack, tuples_of
from support import random_bytes, scaled, to_numpy

from gpufs.integrity import Format, IntegrityError, check, insert, strip, update

any_type = pytest.mark.parametrize("type", [1, 2, 3])


def make_blocks(count, format):
    return random_bytes(count * format.block_size).reshape(count, -1)


def blank(like):
    return on_device(np.zeros_like(like))


def failure(call, *args, **options):
    with pytest.raises(IntegrityError) as caught:
        call(*args, **options)
    return caught.value.block, caught.value.field, caught.value.expected, caught.value.actual


@any_guard
@pytest.mark.parametrize(("block_size", "type"), [(512, 1), (4096, 2), (520, 3), (1, 2), (4099, 1)])
def test_each_operation_gives_isals_bytes_as_dif_and_as_dix(guard, block_size, type):
    old = Format(block_size, guard, type=type, app_tag=0x1234, ref_tag=0x89AB_CDFE)
    new = replace(old, type=type % 3 + 1, app_tag=0xFEDC, ref_tag=7)
    blocks = make_blocks(scaled(5 if block_size < 4096 else 2, 10_007), old)
    dif, tuples = interleaved(blocks, old), tuples_of(blocks, old)
    new_dif, new_tuples = interleaved(blocks, new), tuples_of(blocks, new)

    def assert_writes(call, *args, given=None, **outputs):
        arrays = {name: blank(wanted) for name, wanted in outputs.items()}
        call(on_device(args[0]), *args[1:], **arrays, **({} if given is None else {"tuples": on_device(given)}))
        for name, wanted in outputs.items():
            assert np.array_equal(to_numpy(arrays[name]), wanted), name

    check(on_device(dif), old)
    check(on_device(blocks), old, tuples=on_device(tuples))
    assert_writes(insert, blocks, old, out=dif)
    assert_writes(insert, blocks, old, tuples=tuples)
    assert_writes(insert, blocks, old, out=blocks, tuples=tuples)
    assert_writes(strip, dif, old, out=blocks)
    assert_writes(strip, blocks, old, given=tuples, out=blocks)
    assert_writes(update, dif, old, new, out=new_dif)
    assert_writes(update, dif, old, new, out=blocks, out_tuples=new_tuples)
    assert_writes(update, blocks, old, new, given=tuples, out=new_dif)
    assert_writes(update, blocks, old, new, given=tuples, out_tuples=new_tuples)


@any_guard
@pytest.mark.parametrize("seed", range(scaled(2, 20)))
def test_blocks_and_tuples_may_span_segments_and_no_byte_beside_them_changes(guard, seed):
    old, random = Format(512, guard, app_tag=seed, ref_tag=99), np.random.default_rng(seed)
    new, blocks = replace(old, ref_tag=3), make_blocks(scaled(3, 300), old)
    dif, tuples = interleaved(blocks, old), tuples_of(blocks, old)

    def scatter(make, contents):
        """With empty segments, and some of one byte, in a block and in a tuple."""
        size = contents.size
        cuts = [0, 1, 2, 2, size - 3, size - 2, size, *random.integers(size + 1, size=scaled(4, 400))]
        return make(contents, cuts, skew=int(random.integers(1, 17)))

    source, out = scatter(Scattered, blocks), scatter(Scattered.like, dif)
    insert(source.segments, old, out=out.segments)
    out.assert_holds(dif)
    check(out.segments, old)
    bare, apart = scatter(Scattered.like, blocks), scatter(Scattered.like, tuples)
    update(out.segments, old, new, out=bare.segments, out_tuples=apart.segments)
    bare.assert_holds(blocks)
    apart.assert_holds(tuples_of(blocks, new))
    stripped = scatter(Scattered.like, blocks)
    strip(bare.segments, new, tuples=apart.segments, out=stripped.segments)
    stripped.assert_holds(blocks)
    source.assert_holds(blocks)
    dif[-1, -3] ^= 0x80
    assert failure(check, scatter(Scattered, dif).segments, old)[:2] == (len(blocks) - 1, "ref_tag")


@any_guard
def test_a_flip_in_any_byte_of_a_tuple_names_its_field_and_both_values(guard):
    format = Format(32, guard, app_tag=0x0102, ref_tag=0x0304_0506)
    blocks, (guard_bytes, gap_bytes, ref_bytes) = make_blocks(2, format), WIDTHS[guard]
    fields = [
        ("guard", guard_bytes, getattr(isal, guard)(blocks[1])),
        ("app_tag", 2, 0x0102),
        (None, gap_bytes, 0),
        ("ref_tag", ref_bytes, 0x0304_0507),
    ]
    flips = [(field, value, 0x80 << 8 * byte) for field, size, value in fields for byte in reversed(range(size))]
    assert len(flips) == format.tuple_size
    for index, (field, value, flip) in enumerate(flips):
        tuples = tuples_of(blocks, format)
        tuples[1, index] ^= 0x80
        if field:
            assert failure(check, on_device(blocks), format, tuples=on_device(tuples)) == (
                1,
                field,
                value,
                value ^ flip,
            )
        else:
            check(on_device(blocks), format, tuples=on_device(tuples))


@any_guard
def test_every_verifying_operation_reports_the_lowest_bad_block_and_its_guard_first(guard):
    format = Format(64, guard)
    blocks = make_blocks(scaled(11, 100_000), format)
    dif, lowest, crc = interleaved(blocks, format), len(blocks) // 2 + 1, getattr(isal, guard)
    dif[lowest:, [63, -1]] ^= 1
    wanted, there = (lowest, "guard", crc(dif[lowest, :64]), crc(blocks[lowest])), on_device(dif)
    assert failure(check, there, format) == wanted
    assert failure(strip, there, format, out=blank(blocks)) == wanted
    assert failure(update, there, format, format, out=blank(dif)) == wanted


@any_guard
@pytest.mark.parametrize("bits", [32, 48, 64])
def test_reference_tags_carry_and_wrap_at_the_width_of_their_field(guard, bits):
    format = Format(16, guard, ref_tag=2**bits - 2)
    blocks = make_blocks(4, format)
    tuples = blank(tuples_of(blocks, format))
    insert(on_device(blocks), format, tuples=tuples)
    ref_bytes = WIDTHS[guard][2]
    found = [int.from_bytes(row[-ref_bytes:]) for row in to_numpy(tuples)]
    assert found == [(2**bits - 2 + n) % 256**ref_bytes for n in range(4)]
    check(on_device(blocks), replace(format, type=2, ref_tag=found[0]), tuples=tuples)


@any_type
def test_only_type_3_lets_blocks_change_places(type):
    format = Format(16, type=type, ref_tag=40)
    swapped = on_device(interleaved(make_blocks(3, format), format)[[0, 2, 1]])
    if type == 3:
        check(swapped, replace(format, ref_tag=41))
    else:
        assert failure(check, swapped, format) == (1, "ref_tag", 41, 42)


def test_only_the_masked_bits_of_the_application_tag_are_compared():
    format = Format(16, app_tag=0xABCD)
    dif = on_device(interleaved(make_blocks(1, format), format))
    check(dif, replace(format, app_tag=0x1BC2, app_mask=0x0FF0))
    assert failure(check, dif, replace(format, app_tag=0x1BC2, app_mask=0x0FF1)) == (0, "app_tag", 0x1BC2, 0xABCD)


@any_guard
@any_type
def test_a_block_escapes_only_by_the_rule_of_its_type(guard, type):
    format, block = Format(16, guard, type=type), on_device(random_bytes(16))

    def passes(app_tag, ref_tag, format=format):
        try:
            check(block, format, tuples=on_device(pack(guard, 1, app_tag, ref_tag)))
        except IntegrityError:
            return False
        return True

    assert passes(0xFFFF, -1)
    assert passes(0xFFFF, -2) == passes(0xFFFF, 0) == (type != 3)
    assert not passes(0xFFFE, -1)
    assert not passes(0x7FFF, -1)
    assert not passes(0xFFFF, -1, replace(format, escapes=False))


def test_an_update_copies_an_escaped_block_and_gives_it_no_guard():
    old, new = Format(16), Format(16, ref_tag=5)
    blocks = make_blocks(3, old)
    dif, wanted = interleaved(blocks, old), interleaved(blocks, new)
    dif[1, 16:], wanted[1, 16:] = pack("crc32c", 1, 0xFFFF, 1), 0xFF
    out = blank(dif)
    update(on_device(dif), old, new, out=out)
    assert np.array_equal(to_numpy(out), wanted)
