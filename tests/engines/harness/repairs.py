"""Sound models whose configs are spoilt as exporters spoil them, for either engine to load."""

import json
import shutil
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

import moeconv
from tests.engines.harness.models import Recipe

_LISTS = ("ignore", "modules_to_not_convert")
_AUTO_ROUND = {"quant_method": "auto-round", "sym": True}
_NV_FP = {"data_type": "nv_fp", "bits": 4, "group_size": 16, "act_bits": 4}
_NV_FP |= {"packing_format": "auto_round:llm_compressor"}


def small(dialect, family="qwen3_moe", **more):
    return Recipe(dialect, family, intermediate=256, **more)


# Each changes the section in place, and may give the contents of an hf_quant_config.json.
def nothing_listed(section):
    section.update({key: [] for key in _LISTS if key in section})


def without(*parts):
    def spoil(section):
        for key in section.keys() & _LISTS:
            section[key] = [e for e in section[key] if not e.endswith(parts)]

    return spoil


def lacking(key):
    def spoil(section):
        del section[key]

    return spoil


def replaced(**settings):
    def spoil(section):
        section.clear()
        section.update(settings)

    return spoil


def separate(**left):
    def spoil(section):
        own = {"quant_algo": section["quant_algo"], "group_size": section["group_size"]}
        own |= {"exclude_modules": section["ignore"], "kv_cache_quant_algo": None}
        replaced(**left)(section)
        return {"producer": {"name": "modelopt"}, "quantization": own}

    return spoil


IN_EITHER = {
    **{
        f"{family}-{dialect}": (small(dialect, family), nothing_listed)
        for family, dialect in [
            ("qwen3_moe", "nvfp4"),
            ("qwen3_moe", "fp8_block"),
            ("deepseek_v3", "nvfp4_compressed"),
            ("deepseek_v3", "fp8_block"),
            ("gemma4_text", "nvfp4"),
            ("nemotron_h", "nvfp4"),
        ]
    },
    "half of a fused linear": (small("fp8_block"), without("k_proj")),
    "no block size": (small("fp8_block"), lacking("weight_block_size")),
    "no activation scheme": (small("fp8_block"), lacking("activation_scheme")),
    "stale section": (small("nvfp4"), separate(quant_method="fp8", activation_scheme="dynamic")),
    "nv_fp": (small("nvfp4_compressed", "deepseek_v3"), replaced(**_AUTO_ROUND, **_NV_FP)),
    "AutoRound's FP8": (
        small("fp8_block", "deepseek_v3"),
        replaced(**_AUTO_ROUND, data_type="fp", bits=8, group_size=[128, 128]),
    ),
}


def spoilt(sound, folder, spoil):
    shutil.copytree(sound, folder)
    config = json.loads((folder / "config.json").read_text())
    if own := spoil(config["quantization_config"]):
        (folder / "hf_quant_config.json").write_text(json.dumps(own))
    if not config["quantization_config"]:
        del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def built(engine, command):
    """The type and shape of each parameter, once loaded; None if the engine stops."""
    try:
        with mock.patch(engine._STEPS), engine.started(command, rank=0) as model:
            return {name: (p.dtype, p.shape) for name, p in model.named_parameters()}
    except Exception as error:  # the engines raise every kind
        print(f"{command}: {error!r}")
        return None


def check_repair(engine, name, serve, sound, source, tmp_path):
    """The outputs load as the sound model does, and the source does what the record says."""
    right = built(engine, f"{serve} '{sound}'")
    assert right
    options = {"engine": name, "backend": "portable", "gpu": "B200", "tp": 1}
    out = moeconv.shard(source, tmp_path / "out", verify=False, **options)
    assert built(engine, out.serve_command) == right
    assert built(engine, moeconv.pad(source, tmp_path / "padded", **options).serve_command) == right
    stock = built(engine, f"{serve} '{source}'")
    assert stock != right
    assert out.manifest.repairs[0].stock in (("wrong",) if stock else ("refuses", "wrong"))


def with_plain_layer(sound, folder, hidden=256):
    """A copy whose last layer of experts is in BF16, and that layer's prefix."""
    tensors = load_file(shutil.copytree(sound, folder) / "model.safetensors")
    prefix = max(name.partition(".experts.")[0] for name in tensors if ".experts." in name)
    for name in [name for name in tensors if name.startswith(f"{prefix}.experts.")]:
        del tensors[name]
        tensors[f"{name.rpartition('.')[0]}.weight"] = torch.ones(hidden, hidden).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def check_plain_layer(engine, name, sound, tmp_path):
    source = with_plain_layer(sound, tmp_path / "source")
    out = moeconv.shard(source, tmp_path / "out", engine=name, backend="portable", verify=False)
    first, *_, last = engine.parameters(out.serve_command, rank=0)
    assert last["w13_weight"].dtype == torch.bfloat16
    assert not any("scale" in name for name in last) and any("scale" in name for name in first)


PLAIN_LAYERS = [
    small("nvfp4"),
    small("nvfp4_compressed"),
    small("fp8_block", "minimax_m2"),
    small("nvfp4_compressed", "minimax_m2"),
    small("nvfp4", "gemma4_text"),
]
