"""Small whole models with random quantized experts, in shapes that the engines accept."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.engines.harness.bare_models import BARE_FAMILIES, NUMBERED, clamped_swiglu, swiglu
from tests.engines.harness.dialects import DIALECTS


def family_config(family, hidden, intermediate, experts):
    shared = {
        "vocab_size": 256,
        "hidden_size": hidden,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128,
        "intermediate_size": 1024,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    narrow = {"moe_intermediate_size": intermediate, "num_experts_per_tok": 2}
    settings = {
        "qwen3_moe": narrow | {"num_experts": experts, "head_dim": 64, "norm_topk_prob": True},
        "deepseek_v3": narrow
        | {
            "num_hidden_layers": 3,
            "first_k_dense_replace": 1,
            "n_routed_experts": experts,
            "n_group": 2,
            "topk_group": 1,
            "q_lora_rank": 128,
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "moe_layer_freq": 1,
        },
        "gemma4_text": {
            "enable_moe_block": True,
            "moe_intermediate_size": intermediate,
            "num_experts": experts,
            "top_k_experts": 2,
            "head_dim": 64,
            "global_head_dim": 64,  # older engines cannot read two sizes with this transformers
            "hidden_size_per_layer_input": 0,
        },
        "nemotron_h": narrow
        | {
            "layers_block_type": ["full_attention", "moe", "moe"],
            "num_hidden_layers": 3,
            "n_routed_experts": experts,
            "moe_shared_expert_intermediate_size": 256,
            "head_dim": 64,
        },
        "mixtral": {
            "intermediate_size": intermediate,
            "num_local_experts": experts,
            "head_dim": 64,
        },
        "minimax_m2": {
            "head_dim": 64,
            "rotary_dim": 32,
            "intermediate_size": intermediate,
            "num_local_experts": experts,
            "num_experts_per_tok": 2,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
        },
        "minimax_m3_vl_text": {
            "intermediate_size": intermediate,
            "shared_intermediate_size": intermediate,
            "dense_intermediate_size": 512,
            "n_shared_experts": 1,
            "num_local_experts": experts,
            "num_experts_per_tok": 2,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
        },
        "gpt_oss": {
            "intermediate_size": intermediate,
            "num_local_experts": experts,
            "num_experts_per_tok": 2,
            "head_dim": 64,
        },
    }
    if family == "llama4":
        text = {"intermediate_size": intermediate, "intermediate_size_mlp": 512, "head_dim": 64}
        vision = {"hidden_size": 64, "intermediate_size": 256, "image_size": 56}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vision_output_dim": 128}
        vision |= {"projector_input_dim": 128, "projector_output_dim": 128}
        text = shared | text | {"num_local_experts": experts}
        return transformers.Llama4Config(text_config=text, vision_config=vision)
    return transformers.AutoConfig.for_model(family, **shared | settings[family])


ACTIVATIONS = {
    "gemma4_text": lambda gate, up: torch.nn.functional.gelu(gate, approximate="tanh") * up,
    "nemotron_h": lambda gate, up: up.relu() ** 2,
    "gpt_oss": clamped_swiglu,
    "minimax_m3_vl_text": clamped_swiglu,
    **{name: family.activation for name, family in BARE_FAMILIES.items()},
}


@dataclass(frozen=True)
class Recipe:
    dialect: str
    family: str = "qwen3_moe"
    intermediate: int = 704
    hidden: int = 256
    experts: int = 8
    vocabulary: int = 256
    up_to_gate: float = 1.0  # the ratio of their global scales
    draft: bool = False  # whether DeepSeek's last layer is one for multi-token prediction
    quantized: tuple[str, ...] = ("shared_experts",)  # which other linears, by part of their name


def name(value):
    """A test's id for a Recipe or for options."""
    if isinstance(value, Recipe):
        return f"{value.family}-{value.dialect}"
    return "-".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@dataclass(frozen=True)
class Model:
    folder: Path
    tokens: torch.Tensor  # [T, H]
    answers: list[torch.Tensor]  # for each MoE layer, every expert's output: [E, T, H]


def write_model(folder, recipe):
    torch.manual_seed(0)
    if recipe.family in BARE_FAMILIES:
        return write_bare_model(folder, recipe)
    config = family_config(recipe.family, recipe.hidden, recipe.intermediate, recipe.experts)
    config.get_text_config().vocab_size = recipe.vocabulary
    with torch.device("meta"):
        seeing = hasattr(config, "vision_config")
        kind = (
            transformers.AutoModelForImageTextToText
            if seeing
            else transformers.AutoModelForCausalLM
        )
        skeleton = kind.from_config(config)
    make_matrix, describe = DIALECTS[recipe.dialect]
    tokens = torch.randn(8, recipe.hidden).bfloat16().float()
    tensors, answers, kept = {}, [], []
    for name, placeholder in skeleton.state_dict().items():
        module = name.removesuffix(".weight")
        if name.endswith(".experts.down_proj"):
            answers.append(add_experts(tensors, name.removesuffix(".down_proj"), recipe, tokens))
        elif ".experts." in name:
            continue
        elif placeholder.ndim == 2 and any(part in name for part in recipe.quantized):
            parts, _ = make_matrix(*placeholder.shape, torch.tensor(0.06))
            tensors |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
        else:
            tensors[name] = (0.02 * torch.randn(placeholder.shape)).bfloat16()
            kept += [module] * (placeholder.ndim == 2)

    if recipe.family in ("mixtral", "minimax_m2"):
        tensors = {_as_mixtral(name): tensor for name, tensor in tensors.items()}
        kept = [*map(_as_mixtral, kept)]
    if recipe.draft:
        kept += make_last_layer_a_draft(config, tensors, kept)
    folder.mkdir(parents=True)
    config.architectures, config.dtype = [type(skeleton).__name__], "bfloat16"
    written = json.loads(config.to_json_string()) | {"quantization_config": describe(kept)}
    (folder / "config.json").write_text(json.dumps(written))
    if recipe.family == "nemotron_h":
        tensors = {re.sub(r"^model\.", "backbone.", name): t for name, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return Model(folder, tokens, answers)


def _as_mixtral(name):
    for projection, numbered in NUMBERED.items():
        name = name.replace(projection, numbered)
    return name.replace(".mlp.", ".block_sparse_moe.")


def write_bare_model(folder, recipe):
    family, answers = BARE_FAMILIES[recipe.family], []
    tensors = {family.embedding: torch.full((256, recipe.hidden), 0.02).bfloat16()}
    tokens = torch.randn(8, recipe.hidden).bfloat16().float()
    for prefix in map(family.prefix.format, range(2)):
        layer = {}
        answers.append(add_experts(layer, "", recipe, tokens))
        spelled = dict(family.respell(name[1:], tensor) for name, tensor in layer.items())
        if family.stacked:
            parts = {name.partition(".")[2] for name in spelled}
            experts = range(recipe.experts)
            spelled = {p: torch.stack([spelled[f"{n}.{p}"] for n in experts]) for p in parts}
        tensors |= {f"{prefix}.{name}": tensor for name, tensor in spelled.items()}
    config = family.config(recipe.hidden, recipe.intermediate, recipe.experts)
    section = config["quantization_config"] = DIALECTS[recipe.dialect][1](None)
    if (algorithm := section.get("quant_algo")) and recipe.family in ("kimi_k3", "qwen3_5_moe"):
        layer = {"quant_algo": algorithm, "group_size": section.get("group_size")}
        names = (family.prefix, "model.layers.{}.mlp.experts")  # the second is SGLang's
        layers = {name.format(number): layer for name in names for number in range(2)}
        section |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": []}
    elif algorithm:
        section["ignore"] = ["*attn*", "*shared_expert*", "*gate", "*lm_head", "vision*", "mm_*"]
    if recipe.family == "deepseek_v4":
        config["expert_dtype"] = "fp4" if "fp4" in recipe.dialect else "fp8"
    folder.mkdir(parents=True)
    (folder / family.files[0]).write_text(json.dumps(config))
    save_file(tensors, folder / family.files[1], {"format": "pt"})
    return Model(folder, tokens, answers)


def complete_model(folder, dialect, **settings):
    """Add to a `Synthetic` checkpoint what an engine needs beside its experts, as constants."""
    index_file, config_file = folder / "model.safetensors.index.json", folder / "config.json"
    index, old = json.loads(index_file.read_text()), json.loads(config_file.read_text())
    sizes = (old[key] for key in ("hidden_size", "moe_intermediate_size", "num_experts"))
    known = family_config(old["model_type"], *sizes).to_dict()
    known.pop("layer_types", None)  # it follows from the number of layers
    settings["num_hidden_layers"] = old["num_hidden_layers"]
    config = transformers.AutoConfig.for_model(**known | settings)
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    others = {name: t for name, t in skeleton.state_dict().items() if ".experts." not in name}
    added = {
        name: torch.full(tensor.shape, 0.02, dtype=torch.bfloat16)
        for name, tensor in others.items()
        if name not in index["weight_map"]
    }
    save_file(added, folder / "rest.safetensors", {"format": "pt"})
    index["weight_map"] |= dict.fromkeys(added, "rest.safetensors")
    index_file.write_text(json.dumps(index))
    config.architectures, config.dtype = [type(skeleton).__name__], "bfloat16"
    kept = [name.removesuffix(".weight") for name, tensor in others.items() if tensor.ndim == 2]
    described = {"quantization_config": DIALECTS[dialect][1](kept)}
    config_file.write_text(json.dumps(json.loads(config.to_json_string()) | described))


def reconfigured(model, folder, **settings):
    """A copy of the model's folder with other settings. None removes one."""
    config = json.loads((model.folder / "config.json").read_text()) | settings
    kept = {key: value for key, value in config.items() if settings.get(key, "") is not None}
    (shutil.copytree(model.folder, folder) / "config.json").write_text(json.dumps(kept))
    return folder


def make_last_layer_a_draft(config, tensors, kept):
    """Returns more names of BF16 linears: the new one, and SGLang's for that layer's."""
    config.num_hidden_layers -= 1
    config.num_nextn_predict_layers = 1
    layer, hidden = f"model.layers.{config.num_hidden_layers}", config.hidden_size
    shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,))
    shapes["eh_proj"] = hidden, 2 * hidden
    tensors |= {f"{layer}.{n}.weight": torch.ones(shape).bfloat16() for n, shape in shapes.items()}
    return [f"{layer}.eh_proj", *(n.replace(layer, "model.decoder") for n in kept if layer in n)]


def add_experts(tensors, prefix, recipe, tokens):
    """Adds one layer's experts to `tensors`, and returns their outputs."""
    make_matrix, _ = DIALECTS[recipe.dialect]
    stacked = recipe.family == "gpt_oss"
    experts, outputs = [], []
    for _ in range(recipe.experts):
        size = 0.04 + 0.04 * torch.rand(())
        gate, gate_values = make_matrix(recipe.intermediate, recipe.hidden, size)
        up, up_values = make_matrix(recipe.intermediate, recipe.hidden, size * recipe.up_to_gate)
        down, down_values = make_matrix(recipe.hidden, recipe.intermediate, size / 3)
        if "input_scale" in gate:
            up["input_scale"] = gate["input_scale"].clone()
        if stacked:
            for matrix in gate, up, down:
                matrix["bias"] = torch.randn(len(matrix["weight"])).bfloat16()
        inner = ACTIVATIONS.get(recipe.family, swiglu)(
            tokens @ gate_values.T + gate.get("bias", 0), tokens @ up_values.T + up.get("bias", 0)
        )
        outputs.append(inner @ down_values.T + down.get("bias", 0))
        gated = {} if recipe.family == "nemotron_h" else {"gate_proj": gate}
        experts.append(gated | {"up_proj": up, "down_proj": down})
    named = name_stacked(experts) if stacked else name_separate(experts)
    tensors |= {f"{prefix}.{name}": tensor for name, tensor in named.items()}
    return torch.stack(outputs)


def name_separate(experts):
    return {
        f"{index}.{projection}.{suffix}": tensor
        for index, expert in enumerate(experts)
        for projection, matrix in expert.items()
        for suffix, tensor in matrix.items()
    }


def name_stacked(experts):
    """gpt-oss: all experts in one tensor, gate in its even rows and up in its odd ones."""
    named = {}
    for suffix, new_suffix in {
        "weight": "blocks",
        "weight_scale": "scales",
        "bias": "bias",
    }.items():
        gate, up, down = (
            torch.stack([expert[projection][suffix] for expert in experts])
            for projection in ("gate_proj", "up_proj", "down_proj")
        )
        for name, tensor in ("gate_up", torch.stack([gate, up], 2).flatten(1, 2)), ("down", down):
            blocked = tensor.unflatten(-1, (-1, 16)) if suffix == "weight" else tensor
            named[f"{name}_proj_{new_suffix}"] = blocked
    return named
