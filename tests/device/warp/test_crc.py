"""The CRC of a block, as the library's own code takes it: by any lanes of a warp."""

import isal
import numpy as np
import pytest
from numba import cuda
from support import WARP_FS, random_bytes

from gpufs.device.layout import WHOLE_WARP
from gpufs.device.warp.crc import crc32c_of_block
from gpufs.device.warp.team import with_team
from gpufs.sim import Simulator


@cuda.jit
def sum_block(team, block, out):
    if team >> cuda.laneid & 1:
        out[cuda.laneid] = crc32c_of_block(with_team(WARP_FS, team), np.int64(block.ctypes.data))


@pytest.mark.parametrize("team", [WHOLE_WARP, 1 << 31, 0x00F0_0106, WHOLE_WARP - 1], ids=hex)
def test_every_lane_of_any_team_gets_the_crc_of_a_block(team):
    memory, out = random_bytes(4096 + 16, team), np.full(32, -1)
    block = memory[-memory.ctypes.data % 16 :][:4096]
    Simulator().launch(sum_block, (1, 1, 1), (32, 1, 1), [team, block, out])
    assert out.tolist() == [isal.crc32c(block) if team >> lane & 1 else -1 for lane in range(32)]
