import contextlib

import pytest
from server.by_hand import Client


@pytest.fixture
def connect(tmp_path):
    """A `Client` whose server has started."""
    with contextlib.ExitStack() as stack:

        def make(root=tmp_path, **options):
            client = stack.enter_context(contextlib.closing(Client(root, **options)))
            client.start()
            return client

        yield make
