"""The parts of vLLM's layout step that can be left out, as the shard overwrites their results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from vllm.model_executor import utils

from moeconv.serve.binding import LayerBinding
from moeconv.serve.rank_load import Proof, RankLoad, Step


class VllmRankLoad(RankLoad):
    def prove(self, layer_binding: LayerBinding, step: Step) -> Proof:
        with _shortened(layer_binding):
            return super().prove(layer_binding, step)

    def repeat(self, layer_binding: LayerBinding, step: Step, proof: Proof) -> None:
        method = layer_binding.engine.module.quant_method
        has_mode = getattr(method, "supports_pre_processed_weights", False)  # from 0.31
        if layer_binding.binding.processed is not None and has_mode:
            _shape_as_processed(layer_binding, proof.layer_binding)
            with utils.weights_already_processed():
                step()
        else:
            with _shortened(layer_binding):
                super().repeat(layer_binding, step, proof)

    def is_in_host_memory(self, module: torch.nn.Module) -> bool:
        return any(getattr(p, "_vllm_is_uva_offloaded", False) for p in module.parameters())


def _shape_as_processed(layer_binding: LayerBinding, proven: LayerBinding) -> None:
    """Give the parameters the forms that the step gave the proven layer's, and their scalars."""
    layer, module = layer_binding.meta_layer, layer_binding.engine.module
    device = module.w2_weight.device
    for name, place in layer_binding.binding.param_names.items():
        if layer.tensors[name].is_meta:
            parameter = proven.engine.find(place)
            old, model = layer_binding.engine.get(parameter), proven.engine.get(parameter)
            if old is None or _form(old) != _form(model):
                utils.replace_parameter(
                    module, parameter, torch.empty_like(model.data, device=device)
                )
    input_scales = {
        name: torch.full((len(layer.experts),), scale, dtype=torch.float32)
        for name, scale in vars(layer.rank_tensors.input_scales).items()
    }
    for parameter, name in (layer_binding.binding.processed or {}).items():
        utils.replace_parameter(module, parameter, (layer.tensors | input_scales)[name].to(device))


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


@contextmanager
def _shortened(layer_binding: LayerBinding) -> Iterator[None]:
    """Slow parts of the step do only the first expert, which is the one that the proof compares.

    For all experts they take hundreds of launches, and a third of a per-tensor FP8 load.
    """
    names = vars(sys.modules[type(layer_binding.engine.module.quant_method).__module__])
    shorter: dict[str, Callable[..., Any]] = {
        "process_fp8_weight_tensor_strategy_moe": _requantize_first_expert,
        "process_fp8_input_tensor_strategy_moe": _first_input_scales,
    }
    originals = {name: names[name] for name in shorter if name in names}
    names.update({name: partial(shorter[name], each) for name, each in originals.items()})
    try:
        yield
    finally:
        names.update(originals)


def _first_input_scales(
    largest: Callable[..., Any], w13: torch.Tensor, w2: torch.Tensor, *rest: Any, **options: Any
) -> Any:
    return largest(w13[:1], w2[:1], *rest, **options)  # the probe gives every expert the same


def _requantize_first_expert(
    requantize: Callable[..., Any],
    weight: torch.Tensor,
    scales: torch.Tensor,
    shard_size: int,
    num_experts: int,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    requantize(weight[:1], scales[:1], shard_size, 1, **options)  # in place
    return weight, scales.max(dim=1).values
