"""Launch commands from vendors' recipes and benchmarks, on small models of the same kind."""

import argparse
import re
import shlex
from dataclasses import dataclass

import pytest

import moeconv
from moeconv.launch.arguments import long_name
from moeconv.targets.gpus import find_gpu
from tests.engines.harness import device, kernels
from tests.engines.harness.bare_models import BARE_FAMILIES
from tests.engines.harness.models import Recipe
from tests.engines.harness.pasted import parse_launch
from tests.engines.harness.portable import differences_from_stock, differing_parameters

_PROGRAMS = {"vllm": "vllm serve", "sglang": "sglang serve --model-path"}
_VLLM_TP, _VLLM_EP = "--tensor-parallel-size", "--enable-expert-parallel"
_V4 = "--kv-cache-dtype fp8 --block-size 256"
_FP4, _FP8 = "--quantization modelopt_fp4", "--quantization fp8"
_RUNNER = "--moe-runner-backend"
_DEEPEP = "--moe-a2a-backend deepep --deepep-mode low_latency --ep-dispatch-algorithm static"


def _wide(ranks):
    sizes = " ".join(f"--{kind}-size {ranks}" for kind in ("tp", "dp", "ep"))
    return f"{sizes} --enable-dp-attention {_DEEPEP}"


@dataclass(frozen=True)
class Published:
    family: str
    dialect: str
    gpu: str
    backend: str  # what moeconv must choose
    flags: str
    experts: int = 16
    hidden: int = 256

    def __str__(self):
        return f"{self.family}-{self.dialect}-{self.gpu}-{self.flags[:44]}".replace(" ", "_")

    @property
    def arch(self):
        return find_gpu(self.gpu).arch


VLLM = (
    Published("deepseek_v3", "fp8_block", "H200", "cutlass", f"{_VLLM_TP} 8 {_VLLM_EP}"),
    Published("deepseek_v3", "nvfp4", "B200", "trtllm", f"{_VLLM_TP} 4 {_VLLM_EP}"),
    Published(
        *("deepseek_v3", "fp8_block", "H200", "portable"),
        f"--data-parallel-size 16 --all2all-backend deepep_low_latency {_VLLM_EP} "
        "--moe-backend deep_gemm",
        hidden=2048,  # DeepEP's least
    ),
    Published(
        *("deepseek_v4", "mxfp4_deepseek", "RTX PRO 6000", "portable"),
        f"{_VLLM_TP} 8 {_V4} --moe-backend auto {_VLLM_EP}",
    ),
    Published("deepseek_v4", "mxfp4_deepseek", "B200", "trtllm", f"{_VLLM_TP} 8 {_V4}"),
    Published(
        *("deepseek_v4", "mxfp4_deepseek", "B200", "portable"),
        f"--data-parallel-size 8 {_V4} --moe-backend deep_gemm_mega_moe --enable-eplb {_VLLM_EP}",
    ),
    Published(
        *("deepseek_v4", "mxfp4_deepseek", "H200", "portable"),
        f"--data-parallel-size 8 {_V4} --quantization deepseek_v4_fp8 {_VLLM_EP}",
    ),
    Published("glm_moe_dsa", "fp8_block", "H200", "portable", f"{_VLLM_TP} 8"),
    Published("glm4_moe", "fp8_channel", "H200", "portable", f"{_VLLM_TP} 4"),
    Published(
        "qwen3_5_moe", "fp8_block", "H200", "cutlass", f"-dp 8 --language-model-only {_VLLM_EP}"
    ),
    Published("qwen3_5_moe", "fp8_block", "H200", "portable", f"{_VLLM_TP} 8"),
    Published(
        "qwen3_5_moe", "nvfp4_w4a16", "DGX Spark", "portable", f"{_VLLM_TP} 1 --moe-backend marlin"
    ),
    Published("qwen3_moe", "fp8_block", "H200", "cutlass", f"--data-parallel-size 8 {_VLLM_EP}"),
    Published(
        *("mistral", "fp8_block_compressed", "H200", "portable"),
        f"{_VLLM_TP} 8 --config_format mistral --load_format mistral",
    ),
    Published("nemotron_h", "nvfp4", "B200", "trtllm", f"{_VLLM_TP} 2"),
    Published("gpt_oss", "mxfp4", "B200", "trtllm", f"{_VLLM_TP} 1"),
    Published("gpt_oss", "mxfp4", "H100", "portable", f"{_VLLM_TP} 2"),
    Published("step3p5", "fp8_block", "H200", "cutlass", f"{_VLLM_TP} 8 {_VLLM_EP}"),
    Published("llama4", "nvfp4", "B200", "trtllm", f"{_VLLM_TP} 1 --kv-cache-dtype fp8"),
    Published(
        *("kimi_k3", "mxfp4_compressed", "B300", "trtllm"),
        f"{_VLLM_TP} 8 --load-format fastsafetensors --moe-backend auto",
    ),
    Published(
        *("minimax_m3", "nvfp4", "B200", "trtllm"),
        f"{_VLLM_TP} 4 --block-size 128 --language-model-only",
    ),
    Published("kimi_k25", "int4", "H200", "portable", f"{_VLLM_TP} 8"),
    Published(
        *("kimi_k25", "nvfp4", "GB200", "trtllm"),
        "--data-parallel-size 16 --all2all-backend flashinfer_nvlink_one_sided "
        f"--language-model-only {_VLLM_EP}",
    ),
)

_TRTLLM = f"{_RUNNER} flashinfer_trtllm"
SGLANG = (
    Published(
        "deepseek_v3", "nvfp4", "B200", "trtllm", f"--tp-size 4 --ep-size 1 {_FP4} {_TRTLLM}"
    ),
    Published(
        "deepseek_v3", "fp8_block", "B200", "trtllm", f"--tp-size 8 --ep-size 1 {_FP8} {_TRTLLM}"
    ),
    Published("deepseek_v3", "fp8_block", "H200", "portable", "--tp-size 8"),
    Published(
        "deepseek_v4", "mxfp4_deepseek", "B200", "trtllm", f"--tp-size 8 {_RUNNER} flashinfer_mxfp4"
    ),
    Published("qwen3_5_moe", "nvfp4", "B200", "trtllm", f"--tp-size 4 {_FP4} {_TRTLLM}"),
    Published(
        *("qwen3_5_moe", "nvfp4", "RTX PRO 6000", "cutlass"),
        f"--tp-size 4 {_RUNNER} flashinfer_cutlass {_FP4}",
    ),
    Published("qwen3_5_moe", "fp8_block", "B200", "trtllm", f"--tp-size 4 {_FP8} {_TRTLLM}"),
    Published(
        *("qwen3_5_moe", "fp8_block_ue8m0", "GB200", "deepgemm"),
        f"{_wide(16)} {_FP8} {_RUNNER} deep_gemm",
    ),
    Published("glm_moe_dsa", "nvfp4", "B200", "trtllm", f"--tp-size 8 --ep-size 1 {_FP4}"),
    Published(
        *("glm_moe_dsa", "nvfp4", "GB200", "portable"),
        f"{_wide(16)} {_FP4} --moe-dense-tp-size 1 {_RUNNER} flashinfer_cutedsl",
    ),
    Published(
        *("glm_moe_dsa", "fp8_block_ue8m0", "GB300", "deepgemm"),
        f"{_wide(48)} {_FP8} --moe-dense-tp-size 1 --ep-num-redundant-experts 32",
        experts=64,
    ),
)


def on_arch(launches, *archs):
    selected = [each for each in launches if each.arch in archs]
    return pytest.mark.parametrize("published", selected, ids=str)


def command_for(engine, folder, flags):
    return f"{_PROGRAMS[engine]} {shlex.quote(str(folder))} {flags}"


def _laid_out(harness, command, rank):
    with harness.only_experts_laid_out(), harness.started(command, rank) as loaded:
        return [
            {name: p for name, p in layer.named_parameters() if "weight" in name}
            for layer in harness.expert_layers(loaded)
        ]


def assert_loads_as_stock(engine, harness, published, model, out):
    """The last rank picks the kernel that it would have, and holds what it would have held."""
    engine_args = parse_launch(command_for(engine, "model", published.flags)).engine_args
    parallel = engine_args.parallel
    size = 256 * max(parallel.moe_tp, 2)  # which the engine slices where moeconv does
    recipe = Recipe(
        published.dialect, published.family, size, published.hidden, published.experts, quantized=()
    )
    stock = command_for(engine, model(recipe).folder, published.flags)
    made = moeconv.shard(out=out, launch=stock, gpu=published.gpu, verify=False, workers=1)
    assert (made.manifest.backend, made.launch.stock) == (published.backend, "right")
    stock = re.sub(r"--dp-size (.*) --enable-dp-attention", r"--attn-dp-size \1", stock)
    commands, last = (made.serve_command, stock), parallel.ranks - 1
    with device.on(published.arch):
        if published.backend == "deepgemm":  # a stock load requantizes, to other bytes
            with harness.only_experts_laid_out():
                calls = harness.kernel_calls(made.serve_command, last)
            assert kernels.slot_error(model(recipe), calls) < 1e-5
        elif made.manifest.kernel_ready and engine_args.all_to_all not in (None, "auto"):
            ours, theirs = (_laid_out(harness, command, last) for command in commands)
            assert differing_parameters(ours, theirs) == []  # no token gets past the all-to-all
        elif made.manifest.kernel_ready:  # the loader refuses any other kernel
            with harness.only_experts_laid_out():
                pairs = zip(*(harness.kernel_calls(each, last) for each in commands), strict=True)
                found = [set(kernels.differences(*pair)) for pair in pairs]
            absent = {"routing_bias"} if published.family in BARE_FAMILIES else set()
            assert [names - absent for names in found] == [set(), set()]
        else:
            ours, theirs = (harness.chosen_kernel(each, last) for each in commands)
            assert ours == theirs and ours.split("_")[0] in made.launch.kernel
            assert differences_from_stock(harness, made.manifest, commands, last) == []


def assert_broken_json_is_refused(program, parser):
    """For every flag whose parser takes JSON, and stops at it without its quotes."""
    pairs = ('{"a": "b"}', "{a: b}"), ('["a"]', "[a]")
    actions = (action for action in parser._actions if action.option_strings and action.type)
    flags = [
        (action.option_strings[0], broken)
        for action in actions
        for sound, broken in pairs
        if _takes(action, sound) and not _takes(action, broken)
    ]
    assert len(flags) > 10
    for flag, broken in flags:
        with pytest.raises(moeconv.Refusal, match="not valid JSON"):
            parse_launch(f"{program} m {flag} '{broken}'")


def _takes(action, text):
    try:
        action.type(text)
    except (ValueError, TypeError, argparse.ArgumentTypeError):
        return False
    return True


def assert_flags_are_told_apart(syntax, parser):
    for action in filter(lambda action: action.option_strings, parser._actions):
        known = {syntax.flags[flag] for flag in action.option_strings if flag in syntax.flags}
        assert {long_name(syntax, flag) for flag in action.option_strings} == (known or {None})
        if known - {"served-model-name", "lora-paths"}:  # a second value of another is refused
            assert action.nargs in (None, 0, "?"), action
