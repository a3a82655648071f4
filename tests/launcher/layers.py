"""Published models' expert layers, as a rank holds them, in tensors that are never written."""

import mmap
import pkgutil
from dataclasses import dataclass

import torch

from moeconv.experts import Activation, LayerSpec, Routing, round_up
from moeconv.formats.dtypes import nbytes
from moeconv.kernels.rank_layer import RankLayer
from moeconv.parallel import ParallelConfig
from moeconv.serve.load import TORCH_DTYPES
from moeconv.targets import TARGETS
from moeconv.targets.rank_tensors import RankTensors

TRTLLM = [target for target in TARGETS if target.backend == "trtllm"]
CONSTANTS = {
    "swiglu_clamped": {"alpha": 1.702, "beta": 1.0, "limit": 7.0},
    "situ": {"beta": 4.0, "linear_beta": 25.0},
    "swiglu_step": {"limit": 7.0},
}


@dataclass(frozen=True)
class Model:
    experts: int
    hidden: int
    intermediate: int
    routing: Routing
    biased: bool = False


def softmax(top_k):
    return Routing("softmax_topk", top_k, renormalize=True)


def sigmoid(top_k, scale=1.0):
    return Routing("sigmoid_topk", top_k, renormalize=True, scale=scale)


def grouped(top_k, groups=1, top_groups=1, scale=2.5):
    return Routing("grouped_sigmoid", top_k, True, groups, top_groups, scale)


TOP_1 = Routing("top1_sigmoid", 1, weight_on_input=True)
MODELS = {
    "DeepSeek-R1": Model(256, 7168, 2048, grouped(8, 8, 4)),
    "DeepSeek-V4-Pro": Model(384, 7168, 3072, Routing("sqrtsoftplus_topk", 6, True, scale=2.5)),
    "Gemma-4-26B": Model(128, 2816, 704, softmax(8)),
    "GLM-4.7": Model(160, 5120, 1536, grouped(8)),
    "gpt-oss-120b": Model(128, 2880, 2880, Routing("topk_softmax", 4), biased=True),
    "Kimi-K2": Model(384, 7168, 2048, grouped(8, scale=2.827)),
    "Kimi-K3": Model(896, 3584, 3072, grouped(16, scale=1.0)),
    "Llama-4-Scout": Model(16, 5120, 8192, TOP_1),
    "MiniMax-M2.5": Model(256, 3072, 1536, sigmoid(8)),
    "Nemotron-3-Nano": Model(128, 2688, 1856, grouped(6)),
    "Nemotron-3-Super": Model(512, 1024, 2688, grouped(22, scale=5.0)),
    "Qwen3-30B": Model(128, 2048, 768, softmax(8)),
    "Qwen3.5-397B": Model(512, 4096, 1024, softmax(10)),
    "Step-3.7-Flash": Model(288, 4096, 1280, sigmoid(8, scale=3.0)),
}


def calls(target, activation):
    return pkgutil.resolve_name(target.call).ways(activation)


def last_rank(target, model, activation="swiglu", parallel=ParallelConfig()):  # noqa: B008
    """Padded as the target's alignments say."""
    activation = Activation(activation, **CONSTANTS.get(activation, {}))
    alignment = target.alignment.intermediate(activation.gated)
    spec = LayerSpec(
        format=target.format.name,
        experts=model.experts,
        hidden=model.hidden,
        padded_hidden=round_up(model.hidden, target.alignment.hidden),
        intermediate=model.intermediate,
        rank_intermediate=parallel.rank_intermediate(model.intermediate, alignment),
        biased=model.biased and bool(target.bias),
        activation=activation,
        routing=model.routing,
        layout_version=target.layout_version,
    )
    rank, rank_tensors = parallel.ranks - 1, RankTensors(target, spec)
    experts = parallel.experts(rank, spec)
    inventory = rank_tensors.inventory(len(experts))
    tensors = {name: unwritten(*entry) for name, entry in inventory.items()}
    return RankLayer("", rank, "sm100", experts, rank_tensors, tensors)


def unwritten(dtype, shape):
    """A tensor that takes only addresses: one layer can be larger than the machine's memory."""
    no_reserve = 0x4000  # Linux's MAP_NORESERVE, which `mmap` has only from Python 3.13
    memory = mmap.mmap(-1, nbytes(dtype, shape), mmap.MAP_PRIVATE | no_reserve)
    return torch.frombuffer(memory, dtype=TORCH_DTYPES[dtype]).view(shape)
