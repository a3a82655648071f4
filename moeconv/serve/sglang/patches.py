"""All that moeconv changes in SGLang, and all that it allows for in an older release."""

from moeconv.serve.hooking import Patch

_HOOKS = "moeconv.serve.sglang.hooks"
_CONFIG = "sglang.srt.configs.model_config"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater"

PATCHES = (
    # The list of load formats is closed.
    Patch("sglang.srt.model_loader.loader", "get_model_loader", f"{_HOOKS}:choose_loader"),
    # It would need Run:ai's library for a bucket's configs, and would not check them.
    Patch(
        "sglang.srt.utils.runai_utils",
        "ObjectStorageModel.download_and_get_path",
        f"{_HOOKS}:small_files_from_bucket",
    ),
    # SGLang asks only `main` whether there is an hf_quant_config.json.
    Patch(_CONFIG, "ModelConfig._parse_quant_hf_config", f"{_HOOKS}:quantization_at_revision"),
    # It takes DeepSeek-V4's experts for FP4, unless it finds an FP8 one in a local folder's root.
    Patch(_CONFIG, "ModelConfig.__init__", f"{_HOOKS}:expert_format_from_manifest"),
    # The last pipeline stage opens the checkpoint again, for its draft's embedding.
    Patch(
        "sglang.srt.speculative.pp_draft_embedding",
        "prepare_checkpoint_files",
        f"{_HOOKS}:files_in_common",
    ),
    # These two would read all of the source before a loader is chosen.
    Patch(
        "sglang.srt.utils.weight_page_cache_prefetch",
        "_start_weight_page_cache_prefetch",
        f"{_HOOKS}:skip_prefetch",
        ">=1.0",
    ),
    Patch(
        "sglang.srt.entrypoints.engine",
        "Engine._launch_weight_cache_daemons",
        f"{_HOOKS}:refuse_weight_cache",
    ),
    # A model that turns down updates may still load its own shards again.
    Patch(
        _UPDATER, "SchedulerWeightUpdaterManager.update_weights_from_disk", f"{_HOOKS}:own_reload"
    ),
    # Weights that cannot be loaded again are not discarded.
    Patch(
        _UPDATER,
        "SchedulerWeightUpdaterManager.release_memory_occupation",
        f"{_HOOKS}:keep_weights",
        ">=1.0",
    ),
    # It unpacks the weights before it asks whether the model turns down updates.
    Patch(
        _UPDATER,
        "SchedulerWeightUpdaterManager.begin_weight_update",
        f"{_HOOKS}:ask_before_update",
        "<1.0",
    ),
)

# The known answer swaps a few more names, only for the length of its call: see kernel_call.py.

# Attributes that are new in 0.5.23, each with the value that describes the releases before.
BEFORE_0_5_23 = {
    "enable_paged_experts": False,
    "uses_expert_location": True,
    "runner_backend": None,  # then the layer's runner, or else the flag, names the backend
}
