"""Bad input is refused before any work, and a failure can cross processes."""

import errno
import pickle

import numpy as np
import pytest
from protected import on_device
from support import to_numpy

import gpufs
from gpufs.integrity import Format, IntegrityError, check, crc16, crc64, insert, strip, update

FORMAT = Format(16, "crc16")


def zeros(size):
    return on_device(np.zeros(size, np.uint8))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block_size": 0}, ValueError, "block_size must be from 1"),
        ({"block_size": 512.0}, TypeError, "block_size must be an integer"),
        ({"guard": "crc32"}, ValueError, "guard must be"),
        ({"type": 0}, ValueError, "type must be from 1 to 3"),
        ({"app_tag": 1 << 16}, ValueError, "app_tag must be from 0 to 0xffff"),
        ({"app_mask": -1}, ValueError, "app_mask must be"),
        ({"ref_tag": 1 << 64}, ValueError, "ref_tag must be"),
        ({"guard": "crc16", "type": 2, "ref_tag": 1 << 32}, ValueError, "ref_tag must be from 0 to 0xffffffff,"),
    ],
)
def test_a_format_refuses_what_no_tuple_can_hold(options, error, message):
    with pytest.raises(error, match=message):
        Format(**options)


def test_numpys_integers_do_for_a_format_and_a_seed():
    format, tuples = Format(np.int32(16), ref_tag=np.uint64(2**64 - 1), app_mask=np.uint16(3)), zeros(32)
    insert(zeros(32), format, tuples=tuples)
    assert to_numpy(tuples).view(">u8")[1::2].tolist() == [2**64 - 1, 0]
    assert crc64(b"a", np.uint64(2**63)) == crc64(b"a", 2**63)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: check(zeros(32), FORMAT), ValueError, "32 bytes, .* whole number of blocks of 16 .* tuple of 8"),
        (lambda: check(zeros(24), FORMAT, tuples=zeros(8)), ValueError, "whole number of blocks of 16 bytes$"),
        (lambda: check(zeros(32), FORMAT, tuples=zeros(8)), ValueError, "tuples has 8 bytes, and must have 16"),
        (lambda: check(zeros(32), FORMAT, tuples=[]), ValueError, "tuples has 0 bytes"),
        (lambda: insert(zeros(32), FORMAT, out=zeros(32)), ValueError, "out has 32 bytes, and must have 48"),
        (lambda: strip(zeros(24), FORMAT, out=zeros(24)), ValueError, "out has 24 bytes, and must have 16"),
        (lambda: insert(zeros(16), FORMAT), TypeError, "pass out= .* or tuples="),
        (lambda: update(zeros(24), FORMAT, FORMAT), TypeError, "or out_tuples="),
        (lambda: update(zeros(24), FORMAT, Format(16), out=zeros(32)), ValueError, "only tags"),
        (lambda: insert(zeros(16), FORMAT, out=bytes(24)), ValueError, "out is read-only"),
        (lambda: check([zeros(8), zeros(32)[::2]], FORMAT), ValueError, r"data\[1\] is not contiguous"),
        (lambda: check(zeros(24), 512), TypeError, "must be a gpufs.integrity.Format"),
        (lambda: crc16([1, 2]), TypeError, r"data\[0\]: the array must be"),
        (lambda: crc16(b"", 1 << 16), ValueError, "seed must be from 0 to 0xffff"),
    ],
)
def test_a_call_says_what_is_wrong_with_its_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_output_may_touch_other_arrays_but_not_overlap_any():
    memory = zeros(100)
    insert([memory[:16], memory[:16]], FORMAT, out=memory[16:48], tuples=memory[48:64])
    with pytest.raises(ValueError, match="data and out overlap"):
        insert(memory[:16], FORMAT, out=memory[15:39])
    with pytest.raises(ValueError, match="out and data overlap"):
        insert([memory[23:31], memory[50:58]], FORMAT, out=memory[:24])
    with pytest.raises(ValueError, match="data and tuples overlap"):
        insert([memory[:30], memory[1:3]], FORMAT, tuples=memory[10:26])
    with pytest.raises(ValueError, match="two segments of out overlap"):
        insert(memory[:16], FORMAT, out=[memory[20:32], memory[31:43]])


def test_no_blocks_are_no_error():
    assert check([], FORMAT) is insert(zeros(0), FORMAT, out=zeros(0)) is None


def test_a_failure_is_an_oserror_that_says_everything_and_pickles():
    error = IntegrityError(3, "guard", 2**64 - 1, 0x12)
    error.add_note("of disk 2")
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, gpufs.integrity.IntegrityError)
    assert isinstance(copy, OSError)
    assert (copy.errno, copy.__notes__) == (errno.EILSEQ, ["of disk 2"])
    assert (copy.block, copy.field, copy.expected, copy.actual) == (3, "guard", 2**64 - 1, 0x12)
    assert str(copy).endswith("block 3: its guard is 0x12, expected 0xffffffffffffffff")
