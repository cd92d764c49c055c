import functools

import pytest
from spoiling import make_protected

from rpc_server.wire.protocol import Verify


@pytest.fixture
def verifying(mount):
    """The `mount` fixture, with `verify=True`."""
    return functools.partial(mount, verify=Verify.ALL)


@pytest.fixture
def protected_bytes(tmp_path):
    """The bytes of the protected file "f", which has five blocks and part of a sixth."""
    return make_protected(tmp_path / "f", 5 * 4096 + 1000)
