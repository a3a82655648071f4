"""One rank of `sglang serve`, as far as a CPU goes: from the command to the kernel's arguments."""

import contextlib
import importlib
import os
import re
import shlex
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from tests.engines.harness import device, kernels
from tests.engines.harness.releases import before


def install():
    device.install("sgl_kernel", "deep_ep", "IPython")
    kernels.install()
    import torch._dynamo  # must not find a GPU

    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 64
    torch.cuda.mem_get_info = lambda *_: (device.card.total_memory,) * 2
    torch.cuda.set_device = torch.cuda.synchronize = lambda *_: None
    torch.version.cuda = "13.0"
    device.register_for_cpu("sglang")

    place = "common" if before("sglang", "1.0") else "device"
    utils = importlib.import_module(f"sglang.srt.utils.{place}")
    utils.get_nvgpu_memory_capacity = lambda: device.card.total_memory >> 20

    from sglang.srt.distributed import parallel_state
    from sglang.srt.plugins import load_plugins

    parallel_state.GroupCoordinator = device.Group
    install_quantizers()
    register_models()
    load_plugins()


def register_models():
    """Only those that tests use: importing them all is slow, and some fail halfway without CUDA."""
    from sglang.srt.models import registry

    modules = registry.pkgutil.iter_modules
    used = re.compile(
        r".*\.(deepseek_(v2|v4|nextn)|gemma4.*|gpt_oss|kimi_k.*|m?llama4|mixtral.*"
        r"|minimax_m[23]|nemotron_h|qwen3_(moe|5|next)|glm4_moe|step3p.*|bailing_moe_v3)"
    )
    registry.pkgutil = SimpleNamespace(
        iter_modules=lambda *where: [
            module for module in modules(*where) if used.fullmatch(module[1])
        ]
    )


def install_quantizers():
    """Those that quantize tokens note their scale, for `kernels.outputs`."""
    from sglang.kernels.ops.quantization import fp8_kernel

    def by_tensor(values, scale):
        kernels.quantizer.gain = 1 / float(scale)
        return device.quantize_fp8(values, scale), scale

    def by_group(values, size, **_):
        return values.to(torch.float8_e4m3fn), torch.ones(values.shape[1] // size, len(values)).T

    def to_fp4(values, gain, *_, **__):
        kernels.quantizer.gain = float(gain.flatten()[0])
        return values[:, ::2].to(torch.uint8), values[:, ::16].to(torch.uint8)

    by_groups = importlib.import_module("sglang.kernels.ops.quantization.per_token_group_quant")
    by_groups.per_token_group_quant = lambda values, **_: device.quantize_mxfp8(values, False)
    fp8_kernel.scaled_fp8_quant = by_tensor
    fp8_kernel.per_token_group_quant_fp8 = by_group

    from sglang.srt.layers.quantization import fp8_utils

    sys.modules["sglang.srt.layers.moe.moe_runner.flashinfer_trtllm"].fp4_quantize = to_fp4
    fp8_utils.flashinfer_mxfp8_quantize = device.quantize_mxfp8


@contextlib.contextmanager
def started(command, rank, draft=False):
    """The model that this rank holds once `command` has loaded it."""
    words = shlex.split(command)
    program = words.index("sglang")
    assert words[program + 1] == "serve"
    settings = dict(word.split("=", 1) for word in words[:program])
    with mock.patch.dict(os.environ, settings), _loaded(words[program + 2 :], rank, draft) as model:
        yield model


@contextlib.contextmanager
def _loaded(words, rank, draft):
    """By ModelRunner's steps."""
    from sglang.srt import runtime_context
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import parallel_state
    from sglang.srt.eplb.expert_location import (
        compute_initial_expert_location_metadata,
        set_global_expert_location_metadata,
    )
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.model_loader import get_model
    from sglang.srt.server_args import prepare_server_args

    runtime_context.reset_context()
    arguments = prepare_server_args([*words, "--skip-tokenizer-init", "--log-level", "warning"])
    place = runtime_context.SpawnRanks(world_rank=rank, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=place)
    parallel = runtime_context.get_parallel()
    with device.playing(rank, parallel.tp_size * parallel.pp_size):
        try:
            parallel_state.init_distributed_environment(local_rank=0, backend="fake")
            parallel_state.initialize_model_parallel()
            initialize_dp_attention(server_args=arguments)
            initialize_moe_config()
            model_config = ModelConfig.from_server_args(arguments, is_draft_model=draft)
            placement = compute_initial_expert_location_metadata(
                model_config, runtime_context.get_parallel().moe_ep_rank
            )
            set_global_expert_location_metadata(placement)
            load_config = LoadConfig(runtime_context.get_model().load_format)
            with settled_for(model_config, load_config):
                yield get_model(
                    model_config=model_config,
                    load_config=load_config,
                    device_config=DeviceConfig("cpu"),
                )
        finally:
            parallel_state.destroy_model_parallel()
            parallel_state._WORLD = None


def settled_for(model_config, load_config):
    """Since 1.0 the runner settles a model's kernels and shared experts before it loads."""
    if before("sglang", "1.0"):
        return contextlib.nullcontext()
    from sglang.srt.configs import model_execution
    from sglang.srt.model_loader.loader import resolve_model_shared_experts
    from sglang.srt.runtime_context import get_model

    backends = model_execution.build_moe_backends(model_execution.ModelRole.TARGET)
    with get_model().override(moe_backends=backends):
        shared_experts = resolve_model_shared_experts(model_config, load_config)
    execution = model_execution.ModelExecutionConfig(
        moe_backends=backends, shared_experts=shared_experts, quantization=model_config.quantization
    )
    return get_model().override(**model_execution.entry_leaf_values(execution))


def expert_layers(model):
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    return [module for module in model.modules() if isinstance(module, FusedMoE)]


def moved_by_eplb(model):
    return [m.get_moe_weights() for m in model.modules() if hasattr(m, "get_moe_weights")]


def kernel_call(layer, tokens=4):
    from sglang.srt.layers.moe import get_moe_runner_backend
    from sglang.srt.layers.moe.topk import BypassedTopKOutput, StandardTopKOutput, TopKConfig

    backend = get_moe_runner_backend() if before("sglang", "0.5.23") else layer.runner_backend
    if backend.is_deep_gemm():
        first = layer.moe_ep_rank * layer.num_local_experts
        if before("sglang", "1.0"):  # `apply` gathers these itself
            block = layer.quant_method.quant_config.weight_block_size[1]
            scales = layer.w13_weight_scale_inv, layer.w2_weight_scale_inv
        else:
            held = layer.quant_method.get_deep_gemm_quant_info(layer)
            block, scales = held.block_shape[1], (held.w13_scale, held.w2_scale)
        return kernels.held(first, block, layer.w13_weight, scales[0], layer.w2_weight, scales[1])
    x = torch.ones(tokens, layer.hidden_size_unpadded).bfloat16()
    logits = torch.zeros(tokens, layer.num_experts)
    routed = layer.moe_runner_config.activation == "situ" or layer.moe_runner_config.swiglu_limit
    if backend.is_flashinfer_cutlass() or (routed and backend.is_flashinfer_mxfp4()):
        chosen = torch.arange(layer.top_k, dtype=torch.int32).repeat(tokens, 1)
        routes = StandardTopKOutput(torch.ones(chosen.shape), chosen, logits)
    else:
        routes = BypassedTopKOutput(x, logits, TopKConfig(layer.top_k))
    return kernels.catch(lambda: layer.forward_impl(x, routes))


def kernel_calls(command, rank, draft=False):
    with started(command, rank, draft) as model:
        return [kernel_call(layer) for layer in expert_layers(model)]


_STEPS = "sglang.srt.model_loader.loader.DefaultModelLoader.postprocess_weights"


def only_experts_laid_out():
    """For models whose attention or linears have steps that need a GPU."""

    def steps(model, *_, **__):
        for layer in expert_layers(model):
            layer.quant_method.process_weights_after_loading(layer)

    return mock.patch(_STEPS, staticmethod(steps))


def chosen_kernel(command, rank):
    from moeconv.serve.sglang.layers import _describe

    with mock.patch(_STEPS), started(command, rank) as model:
        return _describe(expert_layers(model)[0]).backend


def parameters(command, rank):
    """Each expert layer's, as the layout step would be given them. Most steps need a GPU."""
    with mock.patch(_STEPS), started(command, rank) as model:
        return [dict(layer.named_parameters(recurse=False)) for layer in expert_layers(model)]
