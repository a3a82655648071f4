"""The known answer's verdict on a simulated kernel, which rounds as real ones do or has a fault."""

import dataclasses
import functools
import logging
import re
from types import SimpleNamespace

import pytest
import torch

import moeconv
from moeconv.engines.vllm.facts import VLLM
from moeconv.errors import CheckFailed
from moeconv.experts import Activation, InputScales
from moeconv.formats.decode import activate, weight_rows
from moeconv.kernels import precision
from moeconv.serve.activations import EngineActivation
from moeconv.serve.known_answer import VARIABLE, Routes, check_known_answer
from moeconv.shards.reading import Shards
from moeconv.targets.rank_tensors import pack_input_scales
from moeconv.testing.synthetic import Synthetic
from tests.engines.harness.device import HostMemory

log = logging.getLogger("engine")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    @functools.cache
    def make(format, intermediate=512, tp=2, **options):
        folder = tmp_path_factory.mktemp(format)
        model_type = "gpt_oss" if format == "mxfp4" else "qwen3_moe"
        model = Synthetic(format, 4, 512, intermediate, layers=1, model_type=model_type)
        options = {"backend": "portable", "tp": tp, "verify": False} | options
        return Shards.open(
            moeconv.shard(model.write(folder / "in"), folder / "out", **options).path
        )

    return make


@pytest.fixture(autouse=True)
def gpu(monkeypatch, caplog):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "stand-in")
    caplog.set_level(logging.INFO, log.name)


def changed(output, **fields):
    return Shards(output.path, dataclasses.replace(output.manifest, **fields))


def prefix_of(output):
    return next(iter(output.manifest.layers))


@dataclasses.dataclass
class Simulated:
    """It reads the shard by undoing the layouts, where the reference has index formulas."""

    output: Shards
    rank: int = 0
    rounding: precision.Precision = precision.BF16
    fault: object = None  # changes the weights, by role
    scales: InputScales | None = None
    name, dtype, top_k, routed_scale = "Simulated", torch.bfloat16, 2, 1.0

    def __call__(self, tokens, slot):
        stored = self.output.layer(self.rank, prefix_of(self.output))
        layer, weights, biases = stored.tensors, [], []
        scales = self.scales or layer.input_scales
        for matrices in stored.undo([stored.experts[slot]]):
            parts = {name: torch.tensor(part[0]) for name, part in matrices.parts.items()}
            values = torch.cat([*weight_rows(layer.target.format, parts)], 1)
            weights += values * torch.tensor(matrices.global_scale[0])[:, None, None]
            biases += parts.get("bias", values[..., :1] * 0)[..., 0]
        gate, up, down = self.fault(*weights) if self.fault else weights
        x = self.round(tokens.float(), scales.a1)
        h = activate(layer.spec.activation, x @ gate.T + biases[0], x @ up.T + biases[1])
        return (self.round(h, scales.a2) @ down.T + biases[2]).bfloat16()

    def round(self, values, scale):
        return self.rounding.quantize(values, torch.tensor(1 / scale)).values


def start(kernel, activation=None):
    output, prefix, rank = kernel.output, prefix_of(kernel.output), kernel.rank
    activation = EngineActivation.wanted_by(activation or output.manifest.layers[prefix].activation)
    layer = SimpleNamespace(
        module=torch.nn.Module(),
        name="its.experts",
        backend="simulated",
        rank=rank,
        tp_rank=output.manifest.parallel.tp_rank(rank),
        experts=output.experts(rank, prefix),
        activation=activation,
    )
    binding = SimpleNamespace(engine=layer, output=output, prefix=prefix)
    with HostMemory():
        check_known_answer(VLLM, [binding], lambda _: kernel, log)


def share_of_limit(caplog):
    found = re.search(r"on stand-in, error (\S+) \(limit (\S+)\), \S+ s", caplog.text)
    assert found, caplog.text
    return float(found[1]) / float(found[2])


def requantized(*weights):
    return [precision.FP8_BLOCK_UE8M0.quantize(1.3 * each).values / 1.3 for each in weights]


def swapped(gate, up, down):
    return up, gate, down


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("format", "rounding", "fault"),
    [
        ("nvfp4", precision.NVFP4, None),
        ("mxfp4", precision.MXFP8, requantized),
        ("mxfp4", precision.NVFP4, None),
        ("fp8_block", precision.FP8_BLOCK_UE8M0, requantized),
        ("fp8_tensor", precision.FP8_TENSOR, requantized),
        ("mxfp8", precision.MXFP8, requantized),
        ("int4", precision.FP8_BLOCK, None),
    ],
)
def test_rounding_stays_far_below_the_limit(shards, caplog, format, rounding, fault, rank):
    start(Simulated(shards(format), rank, rounding, fault))
    assert 0.05 < share_of_limit(caplog) < 0.5


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
@pytest.mark.parametrize("a1", [1e-4, 3e-2])
@pytest.mark.parametrize("a2", [1e-4, 3e-2, 3])
def test_tokens_suit_any_input_scales_or_are_not_sent(shards, caplog, format, a1, a2):
    output = shards(format)
    output = changed(
        output, input_scales={prefix_of(output): InputScales(a1, a2)}, expert_input_scales={}
    )
    start(Simulated(output, 0, precision.NVFP4 if format == "nvfp4" else precision.FP8_TENSOR))
    if "do not fit their input scales" in caplog.text:
        assert a1 == 1e-4  # such quiet tokens leave next to nothing for the down projection
    else:
        assert share_of_limit(caplog) < 0.5


@pytest.mark.parametrize("used", [InputScales(0.003, 0.0001), InputScales(0.01, 0.03)])
def test_a_kernel_may_take_the_experts_input_scales_or_the_layers(shards, caplog, used):
    output, own = shards("nvfp4"), torch.tensor([[0.003, 0.003, 0.0001]] * 4).numpy()
    output = changed(
        output,
        input_scales={prefix_of(output): InputScales(0.01, 0.03)},
        expert_input_scales={prefix_of(output): pack_input_scales([own])},
    )
    start(Simulated(output, 0, precision.NVFP4, scales=used))
    assert share_of_limit(caplog) < 0.5


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_block", "int4"])
@pytest.mark.parametrize(
    "fault",
    [
        swapped,
        lambda gate, up, down: (gate, up, down.roll(1, 1)),
        lambda gate, up, down: (gate, up * 2, down),
        lambda gate, up, down: (gate, up, down * torch.nan),
    ],
    ids=["swapped", "shifted", "doubled", "nan"],
)
def test_a_wrong_answer_stops_the_start(shards, format, fault):
    words = r"its\.experts: Simulated of vLLM .* gives a wrong answer on stand-in"
    with pytest.raises(CheckFailed, match=words) as error:
        start(Simulated(shards(format), fault=fault))
    assert error.value.code == "wrong_answer"


@pytest.mark.parametrize("tokens", [8, 128])
@pytest.mark.parametrize("top_k", [2, 8])
def test_the_asked_experts_rows_follow_other_rows_and_their_padding(tokens, top_k):
    """Or a grouped GEMM could ignore its offsets. Under EP 2, rank 0 holds experts 0 to 63."""
    ids = Routes.to(63, torch.zeros(tokens, 1), top_k, experts=128).ids
    assert (ids.flatten().bincount()[:63] % 64).any()


@pytest.mark.parametrize(("top_k", "experts"), [(1, 1), (1, 4), (2, 2), (4, 4), (8, 9)])
def test_a_token_chooses_no_expert_twice(top_k, experts):
    for expert in range(experts):
        weights, ids, logits = Routes.to(expert, torch.zeros(8, 1), top_k, experts)
        assert all(len(set(row) & set(range(experts))) == top_k for row in ids.tolist())
        assert (weights * ids).sum(1).tolist() == logits.argmax(1).tolist() == [expert] * 8


def test_the_setting_turns_it_off(shards, caplog, monkeypatch):
    monkeypatch.setenv(VARIABLE, "0")
    start(Simulated(shards("nvfp4"), fault=swapped))
    assert not caplog.text


def test_a_rank_of_padding_is_not_asked(shards, caplog):
    start(Simulated(shards("fp8_block", intermediate=384, tp=4), rank=3))
    assert "did not run the known answer for its.experts: the experts" in caplog.text


def test_an_unknown_activation_is_not_asked(shards, caplog):
    output = shards("nvfp4")
    spec = output.manifest.layers[prefix := prefix_of(output)]
    unknown = dataclasses.replace(spec, activation=Activation.unknown(gated=True))
    start(Simulated(changed(output, layers={prefix: unknown})))
    assert "does not know the model's activation" in caplog.text


def test_an_engine_with_another_activation_is_not_judged(shards, caplog):
    start(Simulated(shards("nvfp4"), fault=swapped), activation=Activation("geglu"))
    assert "the engine computes geglu, and the reference swiglu" in caplog.text


def changed_interface(*_):
    raise TypeError("takes no\ntokens")


def test_a_changed_interface_is_reported_and_the_start_goes_on(shards, caplog):
    start(Simulated(shards("nvfp4"), fault=changed_interface))
    assert "TypeError: takes no tokens (at test_known_answer.py:" in caplog.text


def test_a_kernel_that_crashes_the_gpu_stops_the_start(shards, monkeypatch):
    def illegal_access(*_):
        monkeypatch.setattr(torch.Tensor, "cpu", illegal_access)  # as every later call does
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(CheckFailed, match="crashed the GPU"):
        start(Simulated(shards("nvfp4"), fault=illegal_access))


def test_no_random_numbers_are_taken_from_the_engine(shards, caplog):
    kernel, before = Simulated(shards("nvfp4")), torch.get_rng_state()
    start(kernel)
    assert share_of_limit(caplog) < 0.05 and torch.equal(torch.get_rng_state(), before)
