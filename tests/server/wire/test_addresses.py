"""The forms of a shared server's address."""

import pytest

from rpc_server.wire import addresses


@pytest.mark.parametrize("address", ["ipc:///run/gpufs", "ipc://@gpufs"])
def test_zeromqs_form_of_an_address_is_refused_with_the_right_forms(address):
    with pytest.raises(ValueError, match='a socket\'s path or "@name"'):
        addresses.parse(address)
