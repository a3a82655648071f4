import pytest

from tests.checkpoint.folders import Source, shards


@pytest.fixture
def source(tmp_path):
    """Two layers of NVFP4 experts, in two files with an index."""
    return Source.make(tmp_path / "source")


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    return shards(Source.make(tmp_path_factory.mktemp("clean") / "source").shard())
