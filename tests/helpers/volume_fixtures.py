import os

import pytest
from volumes import Mount


@pytest.fixture
def attach(tmp_path):
    """Make a store of `tmp_path`. To the volumes, each is another process."""
    mounts = []

    def make(root=tmp_path, **options):
        mounts.append(Mount(root, **options))
        return mounts[-1]

    yield make
    for mount in mounts:
        mount.abandon()
        os.close(mount.root_fd)


@pytest.fixture
def here(attach):
    return attach()
