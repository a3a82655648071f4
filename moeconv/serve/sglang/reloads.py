"""SGLang reloads by filling the parameters again and running the steps again, and so do shards.

Some steps leave parameters that no checkpoint fits. With those SGLang cannot reload at all.
"""

import torch
from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqOutput
from sglang.srt.runtime_context import get_exec

from moeconv.errors import Refusal
from moeconv.serve.binding import LayerBinding
from moeconv.serve.layers import EngineLayer
from moeconv.serve.parameters import PREFIXES, loaded_parameters
from moeconv.serve.startup import Startup

Shapes = dict[str, torch.Size]


def loaded_shapes(layer: EngineLayer) -> Shapes:
    return {
        prefix + suffix: parameter.shape
        for prefix in PREFIXES
        for suffix, parameter in loaded_parameters(layer, prefix)
    }


def takes_weights_again(binding: LayerBinding, built: Shapes) -> bool:
    """After its step. Padding does no harm."""
    layer, module, spec = binding.engine, binding.engine.module, binding.meta_layer.spec
    stages = getattr(module.quant_method, "_stages_deepgemm_scales", bool)
    if stages() or hasattr(module, "_original_shapes"):  # an update first undoes these steps
        return True
    sizes = layer.rank_intermediate, module.hidden_size
    # Such a layer is filled past its weight loader, padding and all.
    direct = layer.interleaved and sizes == (spec.rank_intermediate, spec.padded_hidden)
    now = loaded_shapes(layer)
    return now.keys() == built.keys() and all(
        (direct or hasattr(getattr(module, name), "weight_loader"))
        and len(now[name]) == len(shape)
        and all(new >= old for new, old in zip(now[name], shape, strict=True))
        for name, shape in built.items()
    )


def no_reload(remedy: str) -> Refusal:
    return Refusal(
        "SGLang cannot load weights again into the layout of this MoE kernel.",
        f"{remedy}, or choose another --moe-runner-backend.",
        code="unsupported_feature",
    )


class Guard(torch.nn.Module):
    """On a model that was given as shards. Other weights would lack their padding and repairs."""

    reason = (
        "A model that was given as moeconv's shards can only be reloaded from them: call "
        "update_weights_from_disk with its own path. For other updates, serve the source with "
        "MOECONV_SHARDS, or the output of `moeconv pad`."
    )

    def __init__(self, startup: Startup, reloadable: bool) -> None:
        super().__init__()
        self.startup, self.lifted = startup, False
        self.no_release: Refusal | None = None
        features = get_exec().features
        if features.enable_memory_saver and not (reloadable or features.enable_weights_cpu_backup):
            self.no_release = no_reload("To release them, start with --enable-weights-cpu-backup")
            # Before 1.0, SGLang cannot turn down a release.
            if "success" not in ReleaseMemoryOccupationReqOutput.__struct_fields__:
                raise self.no_release

    @property
    def _derived_weight_cache_error(self) -> str | None:
        """SGLang asks every module for this before an update writes anything."""
        return None if self.lifted else self.reason
