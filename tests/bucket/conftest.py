"""Other folders can import these fixtures. A server that cannot be started is a failure."""

import pytest

from tests.bucket import servers
from tests.bucket.models import made  # noqa: F401 (a fixture)
from tests.bucket.relay import Relay


@pytest.fixture(scope="session")
def minio():
    with servers.minio() as server:
        yield server


@pytest.fixture(scope="session")
def azurite():
    with servers.azurite() as server:
        yield server


@pytest.fixture
def server(request):
    """MinIO, unless a test names another."""
    return request.getfixturevalue(getattr(request, "param", "minio"))


@pytest.fixture
def relay(server, monkeypatch):
    """This process and its children reach the server through it."""
    with Relay(server.port) as relay:
        for name, value in server.environment(relay).items():
            monkeypatch.setenv(name, value)
        yield relay


@pytest.fixture
def bucket(server, relay):
    """The URL of an empty prefix."""
    return server.new_prefix()
