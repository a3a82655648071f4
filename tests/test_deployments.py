"""Deployments that people run, at their real widths, with one layer of a few random experts."""

import shutil
from typing import NamedTuple

import pytest

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.conversions import TOLERANCE, differences_from_upstream, error_of
from tests.upstream import Layer, read_layer
from tests.upstream.plain import plain_answer

PREFIX = "model.layers.0.mlp.experts"


class Model(NamedTuple):
    path: object
    layer: Layer
    answer: dict


def model_fixture(model_type, format, hidden, intermediate, experts):
    @pytest.fixture(scope="class")
    def model(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp(model_type)
        Synthetic(format, experts, hidden, intermediate, 1, model_type).write(folder)
        yield read_model(folder, format)
        shutil.rmtree(folder)

    return model


def read_model(folder, format):
    layer = read_layer(folder, PREFIX, format)
    return Model(folder, layer, plain_answer(layer))


def assert_right(sharded, model, *, hidden, width):
    spec = sharded.manifest.layers[PREFIX]
    assert (spec.padded_hidden, spec.rank_intermediate) == (hidden, width)
    assert differences_from_upstream(sharded, PREFIX, model.layer) == []
    assert error_of(sharded, PREFIX, model.answer) < TOLERANCE


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)


class TestDeepSeekR1Nvfp4:
    model = model_fixture("deepseek_v3", "nvfp4", hidden=7168, intermediate=2048, experts=4)

    def test_tp4(self, model, out):
        assert_right(moeconv.shard(model.path, out, tp=4), model, hidden=7168, width=512)

    def test_dp4_with_ep(self, model, out):
        assert_right(moeconv.shard(model.path, out, dp=4, ep=4), model, hidden=7168, width=2048)


class TestDeepSeekR1Fp8:
    model = model_fixture("deepseek_v3", "fp8_block", hidden=7168, intermediate=2048, experts=8)

    @pytest.mark.parametrize(("ep", "width"), [(1, 256), (8, 2048)])
    def test_eight_ranks_on_trtllm(self, model, out, ep, width):
        sharded = moeconv.shard(model.path, out, tp=8, ep=ep, verify=False)
        assert_right(sharded, model, hidden=7168, width=width)


class TestGemma4Nvfp4:
    model = model_fixture("gemma4", "nvfp4", hidden=2816, intermediate=704, experts=4)

    def test_tp4(self, model, out):
        assert_right(moeconv.shard(model.path, out, tp=4), model, hidden=2816, width=192)


@pytest.mark.parametrize(
    ("backend", "arch", "hidden"),
    [("trtllm", "sm100", 3072), ("cutlass", "sm100", 2944), ("cutlass", "sm90", 2944)],
)
class TestGptOssMxfp4:
    model = model_fixture("gpt_oss", "mxfp4", hidden=2880, intermediate=2880, experts=2)

    @pytest.mark.parametrize(("parallel", "width"), [({"tp": 2}, 1536), ({"dp": 2, "ep": 2}, 2944)])
    def test_two_ranks(self, model, out, backend, arch, hidden, parallel, width):
        sharded = moeconv.shard(model.path, out, backend=backend, arch=arch, **parallel)
        assert_right(sharded, model, hidden=hidden, width=width)


class TestQwen3Fp8OnDeepGemm:
    model = model_fixture("qwen3_moe", "fp8_block", hidden=2048, intermediate=768, experts=4)

    def test_sm90_is_exact(self, model, out):
        sharded = moeconv.shard(model.path, out, backend="deepgemm", arch="sm90", dp=2, ep=2)
        assert_right(sharded, model, hidden=2048, width=768)

    def test_sm100_is_requantized(self, model, out):
        sharded = moeconv.shard(
            model.path, out, backend="deepgemm", arch="sm100", dp=2, ep=2, allow_lossy=True
        )
        requantized = read_model(moeconv.merge(out, out.with_name("merged")).path, "fp8_block")
        assert_right(sharded, requantized, hidden=2048, width=768)
        (step,) = sharded.manifest.lossy
        assert error_of(sharded, PREFIX, model.answer) < 3 * step.relative_error < 0.1
