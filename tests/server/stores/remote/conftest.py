import functools

import botocore.session
import pytest
from support import effort

_one_loader = functools.cache(botocore.session.create_loader)


@pytest.fixture(autouse=True)
def _parse_s3s_description_once(monkeypatch):
    """Each client has a session of its own, which would parse megabytes of JSON again."""
    monkeypatch.setattr(botocore.session, "create_loader", effort(_one_loader, botocore.session.create_loader))
