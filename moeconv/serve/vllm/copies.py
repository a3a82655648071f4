"""A copy of a model's processed weights would lose a scalar that the shards have replaced."""

from typing import Any, NoReturn

import torch

from moeconv.errors import Refusal


def forbid_copies(model: torch.nn.Module, vllm_config: Any) -> None:
    """For shards that keep up's own global scale: a copy would derive it again, from the gate's."""
    if getattr(getattr(vllm_config, "model_share_config", None), "export", False):
        _refuse_copy()
    model.register_state_dict_pre_hook(_refuse_copy)  # which each way of saving it asks for
    # A peer needs no plugin, but it stops at a tensor for which it has no module, and names it.
    marker = torch.nn.Module()
    marker.register_buffer("marker", torch.zeros(1), persistent=False)
    model.add_module("moeconv_shards_with_unequal_scales_cannot_be_copied", marker)


def _refuse_copy(*_: object, **__: object) -> NoReturn:
    raise Refusal(
        "These shards have unequal gate and up scales, which vLLM would lose in a copy of its "
        "processed weights.",
        "Start each server from the shards, with no --model-share-config and no saved state.",
        code="unequal_scales",
    )
