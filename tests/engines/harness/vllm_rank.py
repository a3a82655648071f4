"""One rank of `vllm serve`, as far as a CPU goes: from the command to the kernel's arguments."""

import contextlib
import functools
import gc
import importlib
import os
import shlex
import sys
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import torch

from tests.engines.harness import device, kernels
from tests.engines.harness.releases import before


def install():
    os.environ["VLLM_LOGGING_LEVEL"] = "WARNING"
    compiled = "_C", "_C_stable_libtorch", "_flashkda_C", "vllm_flash_attn._vllm_fa2_C"
    device.install("deep_ep", *(f"vllm.{name}" for name in compiled))
    kernels.install()
    device.register_for_cpu("vllm")
    sys.modules["flashinfer"].mxfp8_quantize = device.quantize_mxfp8
    torch.ops._C = CudaOps()
    torch.ops.deep_select = mock.Mock(**{"get_alignment_requirement.return_value": (1024, 32)})
    no = mock.Mock(return_value=False)
    for op in "index_decode_score", "dense_gemm1_mxfp8", "finalize_allreduce_norm":  # CuTe DSL
        absent = mock.MagicMock(can_fuse_gemm1=no, supports_fused_moe_finalize=no)
        sys.modules[f"vllm.models.minimax_m3.nvidia.ops.{op}"] = absent

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class CudaInHostMemory(NonNvmlCudaPlatform):
        device_type = "cpu"
        device_count = staticmethod(lambda: 64)
        get_device_capability = staticmethod(
            lambda device_id=0: DeviceCapability(device.card.major, device.card.minor)
        )
        import_kernels = staticmethod(lambda: None)
        is_integrated_gpu = staticmethod(lambda *_: False)
        is_pin_memory_available = staticmethod(lambda: False)

    vllm.platforms.current_platform = CudaInHostMemory()

    from vllm.triton_utils import triton
    from vllm.utils import deep_gemm

    triton.Config = lambda kwargs, **_: SimpleNamespace(kwargs=kwargs, num_stages=1)
    deep_gemm.is_deep_gemm_supported = lambda: True  # it would look for nvcc

    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators.all2all import FlashInferNVLinkOneSidedManager
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.model_executor.model_loader import default_loader
    from vllm.model_executor.models import registry

    # Plain torch, but it asserts that its tensor is on a GPU.
    on_gpu = mock.patch.object(torch.Tensor, "is_cuda", True)
    to_signed = "convert_packed_uint4b8_to_signed_int4_inplace"
    setattr(quant_utils, to_signed, on_gpu(getattr(quant_utils, to_signed)))

    # It needs a GPU, so vLLM's plain reader answers for it.
    default_loader.fastsafetensors_weights_iterator = lambda files, *_, **__: (
        default_loader.safetensors_weights_iterator(files, False)
    )
    device.Group.device_communicator.all2all_manager.__class__ = FlashInferNVLinkOneSidedManager
    parallel_state.GroupCoordinator = device.Group
    parallel_state._node_count = lambda group: 1
    registry._run_in_subprocess = lambda inspect: inspect()  # a child would lack these stand-ins
    if before("vllm", "0.31"):
        from vllm.model_executor.layers.fused_moe import utils

        utils._pack_topk_ids_weights_kernel = defaultdict(lambda: pack_routes)  # by grid


def pack_routes(ids, weights, output, *_, **__):
    """For the Triton kernel that puts each id and its BF16 weight in one word."""
    output.copy_(ids << 16 | weights.bfloat16().view(torch.int16))


class CudaOps:
    """vLLM's compiled ops. Those that quantize tokens note their scale, for `kernels.outputs`."""

    def __init__(self):
        self.static_scaled_fp8_quant = mock.Mock(side_effect=self.quantize_fp8)
        self.scaled_fp4_quant = mock.Mock(out=self.quantize_fp4)
        self.per_token_group_fp8_quant = mock.Mock()

    def __getattr__(self, name):
        if "support" in name:
            return lambda *_: True
        return mock.Mock(side_effect=NotImplementedError(f"{name} needs a GPU"))

    @staticmethod
    def quantize_fp8(output, values, scale, group_shape=None):
        kernels.quantizer.gain = 1 / float(scale)
        output.copy_(device.quantize_fp8(values, scale))

    @staticmethod
    def quantize_fp4(values, gain, *_, **__):
        kernels.quantizer.gain = float(gain.flatten()[0])


_NO_COLLECTOR = dict.fromkeys(("collect", "freeze"), mock.DEFAULT)  # one process loads many models


def add_serve_flags(parser):
    place = "launchers" if before("vllm", "0.33") else "common"
    place = "openai" if before("vllm", "0.29") else place
    return importlib.import_module(f"vllm.entrypoints.{place}.cli_args").make_arg_parser(parser)


@functools.cache
def parser():
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return add_serve_flags(FlexibleArgumentParser())


@contextlib.contextmanager
def started(command, rank, draft=False):
    """The model that this rank holds once `command` has loaded it."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.model_executor.layers.quantization.utils.flashinfer_mxint4_moe import (
        is_flashinfer_mxint4_moe_available,
    )
    from vllm.model_executor.model_loader import get_model
    from vllm.transformers_utils import repo_utils
    from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used
    from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

    words = shlex.split(command)
    program = words.index("vllm")
    assert words[program + 1] == "serve"
    settings = dict(word.split("=", 1) for word in words[:program])
    arguments = parser().parse_args(
        [*words[program + 2 :], "--skip-tokenizer-init", "--enforce-eager", "--no-use-tqdm-on-load"]
    )
    arguments.model = arguments.model_tag
    with mock.patch.dict(os.environ, settings), mock.patch.multiple(gc, **_NO_COLLECTOR):
        # What vLLM keeps for the life of a process: two settings, and the Hub's address.
        is_deep_gemm_e8m0_used.cache_clear()
        is_flashinfer_mxint4_moe_available.cache_clear()
        repo_utils._hf_api = None
        config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
        parallel = config.parallel_config
        parallel.data_parallel_rank, parallel.rank = divmod(rank, parallel.world_size)
        with device.playing(rank, parallel.world_size_across_dp), set_current_vllm_config(config):
            try:
                parallel_state.init_distributed_environment(
                    parallel.world_size, parallel.rank, local_rank=0, backend="fake"
                )
                parallel_state.initialize_model_parallel(
                    parallel.tensor_parallel_size, parallel.pipeline_parallel_size
                )
                reset_workspace_manager()
                init_workspace_manager(torch.device("cpu"))
                model = config.speculative_config.draft_model_config if draft else None
                yield get_model(vllm_config=config, model_config=model)
            finally:
                parallel_state.destroy_model_parallel()
                parallel_state._WORLD = None


def expert_layers(model):
    kinds = {"RoutedExperts", "DeepGemmMegaMoEExperts", "DeepseekV4MegaMoEExperts"}
    return [m for m in model.modules() if kinds & {kind.__name__ for kind in type(m).__mro__}]


def reload(model):
    """As a worker does when it wakes from sleep level 2. Call it inside `started`."""
    from vllm.config import get_current_vllm_config

    config = get_current_vllm_config()
    if before("vllm", "0.32"):
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        parts = {name: getattr(config, f"{name}_config") for name in ("load", "model", "lora")}
        runner = mock.Mock(get_model=lambda: model, **{f"{n}_config": p for n, p in parts.items()})
        GPUModelRunner.reload_weights(runner)
    else:
        from vllm.model_executor.model_loader.reload.inplace import reload_weights

        reload_weights(config, model, None, None, is_checkpoint_format=True)


def moved_by_eplb(model):
    return [layer.get_expert_weights() for layer in expert_layers(model)]


def kernel_call(layer, tokens=4):
    from vllm.model_executor.layers.fused_moe.prepare_finalize import no_dp_ep
    from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

    config = layer.moe_config
    if config.moe_backend == "deep_gemm":
        held = layer.quant_method.moe_kernel.fused_experts
        block = 32 if layer.w13_weight.dtype == torch.uint8 else held.block_shape[1]
        first = 0 if layer.expert_map is None else layer.expert_map.tolist().index(0)
        return kernels.held(
            first, block, layer.w13_weight, held.w1_scale, layer.w2_weight, held.w2_scale
        )
    kernel = layer.quant_method.moe_kernel
    if kernel and "OneSided" in type(kernel.prepare_finalize).__name__:  # it needs its peers
        kernel.impl.prepare_finalize = no_dp_ep.make_moe_prepare_and_finalize_no_dp_ep(False)
    padded = not layer.quant_method.skip_forward_padding
    x = torch.ones(tokens, config.hidden_dim if padded else config.hidden_dim_unpadded).bfloat16()
    reset_workspace_manager()
    init_workspace_manager(x.device)
    if layer.quant_method.is_monolithic:
        logits = torch.zeros(tokens, layer.global_num_experts)
        return kernels.catch(lambda: layer.forward_monolithic(x, logits))
    chosen = torch.arange(layer.top_k, dtype=torch.int32).repeat(tokens, 1)
    return kernels.catch(lambda: layer.forward_modular(x, torch.ones(chosen.shape), chosen))


def kernel_calls(command, rank, draft=False):
    with started(command, rank, draft) as model:
        return [kernel_call(layer) for layer in expert_layers(model)]


_STEPS = "vllm.model_executor.model_loader.base_loader.process_weights_after_loading"


def only_experts_laid_out():
    """For models whose attention or linears have steps that need a GPU."""

    def steps(model, *_):
        for layer in expert_layers(model):
            layer.quant_method.process_weights_after_loading(layer)

    return mock.patch(_STEPS, steps)


def chosen_kernel(command, rank):
    from moeconv.serve.vllm.layers import describe

    with mock.patch(_STEPS), started(command, rank) as model:
        return describe(model)[0].backend


def parameters(command, rank):
    """Each expert layer's, as the layout step would be given them. Most steps need a GPU."""
    with mock.patch(_STEPS), started(command, rank) as model:
        return [dict(layer.named_parameters(recurse=False)) for layer in expert_layers(model)]
