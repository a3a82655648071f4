"""What moeconv must know about how an engine reads a checkpoint's quantization config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from moeconv.checkpoint.files.config import Json
from moeconv.checkpoint.module_lists import Rule

ModelTypes = tuple[str, ...]  # what a `model_type` starts with
EVERY_MODEL: ModelTypes = ("",)


@dataclass(frozen=True)
class Exclusion:
    """How it reads one method's list of the modules that are not quantized."""

    keys: tuple[str, ...]  # it takes the first that has entries
    linear: tuple[Rule, ...]  # for a linear, under its fused name
    piece: tuple[Rule, ...]  # for each matrix that is fused into it
    experts: tuple[Rule, ...]  # for a layer of experts. With none, they go by their pieces
    head: bool = False  # whether the method covers lm_head without naming it


@dataclass(frozen=True)
class ConfigFacts:
    methods: tuple[str, ...]  # every `quant_method` that it knows
    algorithms: tuple[str, ...]  # the `quant_algo`s of ModelOpt's that it takes
    auto_round_types: tuple[str, ...]  # the `data_type`s in which it runs AutoRound's experts
    # Given ModelOpt's section, and whether it is hf_quant_config.json's: does it mistake it?
    mistakes_modelopt: Callable[[Json, bool], bool]
    exclusions: Mapping[str, Exclusion]  # by method
    # Whether experts that a mixed config does not list get the format of anything beside them.
    experts_follow_block: bool
    by_suffix: ModelTypes  # their code also matches the list's entries as suffixes
    # These hold patterns of modules' names.
    also_quantizes: Mapping[ModelTypes, str]  # beyond the linears that every model's code does
    spares: Mapping[ModelTypes, str]
    renames: Mapping[ModelTypes, Mapping[str, str]]  # to its own names, which lists must match
    # Under "fp8", the keys whose value "mxfp4" it reads as the experts' format.
    mxfp4_keys: Mapping[str, ModelTypes]
    only_experts: Mapping[str, ModelTypes]  # a `format` that it reads as gpt-oss's, in these
    goes_by_expert_dtype: ModelTypes  # there it takes them for FP4, unless that key says "fp8"
    goes_by_tensors: ModelTypes  # there it looks at the experts' tensors
    pads_shared_expert: ModelTypes  # their code deals its FP8 blocks out whole, at any TP size
    whole_shared_expert: Mapping[str, ModelTypes]  # variables that give each rank all of it
    demands_whole_file: bool = False  # whether it needs all that `quant_config.completed` adds
