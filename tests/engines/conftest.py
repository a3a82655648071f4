import functools

import pytest

import moeconv
from tests.hub.standin import StandIn

pytest.register_assert_rewrite(
    *(
        f"tests.engines.harness.{name}"
        for name in (
            "either_engine",
            "portable",
            "placement",
            "launches",
            "sample",
            "sweep",
            "drafts",
            "buckets",
        )
    )
)

# These need an engine. scripts/test-engines names them, which overrides this.
collect_ignore = ["in_vllm", "in_sglang", "in_sglang_sm90"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with StandIn(tmp_path / "home") as hub:
        hub.point_client(monkeypatch)
        yield hub


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Writes the model of a Recipe, once."""
    from tests.engines.harness.models import write_model

    return functools.cache(
        lambda recipe: write_model(tmp_path_factory.mktemp("source") / "a model", recipe)
    )


@pytest.fixture(scope="session")
def sharded(model, tmp_path_factory):
    """Shards the model of a Recipe, once for the same options. Copy the result to change it."""

    @functools.cache
    def shard(recipe, **options):
        out = tmp_path_factory.mktemp("shards") / "its shards"
        return moeconv.shard(model(recipe).folder, out, verify=False, **options)

    return shard
