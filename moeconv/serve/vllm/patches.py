"""All that moeconv changes in vLLM, apart from adding its loader."""

from moeconv.serve.hooking import Patch

LOADER = "vllm.model_executor.model_loader", "moeconv.serve.vllm.loader"

_HOOKS = "moeconv.serve.vllm.hooks"
_CONFIG = "vllm.transformers_utils.config"

PATCHES = (
    # So that an unchanged command, and `LLM(model=OUT)`, get the loader.
    Patch("vllm.engine.arg_utils", "EngineArgs.create_engine_config", f"{_HOOKS}:choose_loader"),
    # vLLM looks in the root's headers for an `lm_head` that is not tied, and for the dtype.
    Patch(_CONFIG, "_read_safetensors_metadata_in_dir", f"{_HOOKS}:headers_in_folder"),
    Patch(_CONFIG, "_read_safetensors_metadata_in_repo", f"{_HOOKS}:headers_on_hub", ">=0.32"),
)
