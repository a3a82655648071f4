"""The shards that real kernels are run on. A CPU runs the sm100 ones on stand-ins."""

import shutil
from dataclasses import dataclass, field

from safetensors.torch import load_file, save_file

import moeconv
from tests.producers import exported

DEEPSEEK = {"hidden": 7168, "intermediate": 2048, "experts": 4}
GPT_OSS = {"hidden": 2880, "intermediate": 2880}


@dataclass(frozen=True)
class Case:
    arch: str
    backend: str
    checkpoint: str
    options: dict
    sizes: dict = field(default_factory=dict)
    dead_expert: bool = False  # expert 0's block scales become 1e-23, as in published models

    def __str__(self):
        settings = [f"{key}{value}" for key, value in (self.options | self.sizes).items()]
        return "-".join(
            [self.arch, self.backend, self.checkpoint, *settings, *["dead"] * self.dead_expert]
        )

    def export(self):
        return exported(self.checkpoint, **self.sizes)

    def shard(self, folder, verify=False):
        """The source and the output."""
        source = self.export().path
        if self.dead_expert:
            source = _with_dead_expert(source, folder / "source")
        options = {"backend": self.backend, "arch": self.arch, "verify": verify, **self.options}
        return source, moeconv.shard(source, folder / "out", **options).path


def _with_dead_expert(source, copy):
    for file in shutil.copytree(source, copy).glob("*.safetensors"):
        tensors = load_file(file)
        for name, tensor in tensors.items():
            if ".experts.0." in name and name.endswith("weight_scale"):
                tensor.fill_(1e-23)
        save_file(tensors, file)
    return copy


def _block_fp8(arch, backend, **options):
    checkpoint = "qwen3_moe-fp8_block"
    return [
        Case(arch, backend, checkpoint, {"tp": 2, **options}),
        Case(arch, backend, checkpoint, {"tp": 4, **options}),  # rank 3 is empty
        Case(arch, backend, checkpoint, {"ep": 3, **options}),
        Case(arch, backend, checkpoint, {"tp": 4, "ep": 2, **options}, dead_expert=True),
        Case(arch, backend, checkpoint, {"tp": 3, **options}, DEEPSEEK),
    ]


def _tensor_fp8(arch, backend):
    return [
        Case(arch, backend, "qwen3_moe-fp8", {"tp": 5}),
        Case(arch, backend, "qwen3_moe-fp8", {"ep": 3}),
        Case(arch, backend, "llama4-fp8", {"tp": 4, "ep": 2}),  # the weight is on the input
        Case(arch, backend, "qwen3_moe-fp8_dead_expert", {"tp": 3}),
    ]


def _mxfp4(arch, backend):
    return [
        Case(arch, backend, "gpt_oss-mxfp4", {"tp": 3}),  # rank 2 is empty
        Case(arch, backend, "gpt_oss-mxfp4", {"ep": 3}),
        Case(arch, backend, "qwen3_moe-mxfp4", {"tp": 4, "ep": 2}),
        Case(arch, backend, "gpt_oss-mxfp4", {"tp": 2}, GPT_OSS),
    ]


def _nvfp4(arch, backend):
    return [
        Case(arch, backend, "gemma4-nvfp4", {"tp": 4}),
        Case(arch, backend, "gemma4-nvfp4", {"tp": 8}),  # ranks 6 and 7 are empty
        Case(arch, backend, "deepseek_v3-nvfp4", {"ep": 3}),
        Case(arch, backend, "nemotron_h-nvfp4", {"tp": 4, "ep": 2}),  # no gate
        Case(arch, backend, "llama4-nvfp4", {"tp": 2}),
        Case(arch, backend, "minimax_m2-nvfp4", {"ep": 2}),
        Case(arch, backend, "qwen3_moe-nvfp4_dead_expert", {"tp": 2}),
        Case(arch, backend, "deepseek_v3-nvfp4", {"tp": 3}, DEEPSEEK),
    ]


def _mxfp8(arch, backend):
    return [Case(arch, backend, "qwen3_moe-mxfp8", options) for options in ({"tp": 2}, {"ep": 3})]


SM90 = [
    *_tensor_fp8("sm90", "cutlass"),
    *_block_fp8("sm90", "cutlass"),
    *_mxfp4("sm90", "cutlass"),
    *_block_fp8("sm90", "deepgemm"),
    *_nvfp4("sm90", "cutile"),
    Case("sm90", "cutile", "qwen3_moe-w4a16_nvfp4", {"tp": 2}),
]
SM100 = [
    *(
        case
        for backend in ("trtllm", "cutlass")
        for cases in (_nvfp4, _mxfp4, _mxfp8, _tensor_fp8)
        for case in cases("sm100", backend)
    ),
    Case("sm100", "trtllm", "gpt_oss-nvfp4", {"tp": 2}),
    Case("sm100", "cutlass", "gpt_oss-nvfp4", {"tp": 2}),
    Case("sm100", "trtllm", "deepseek_v3-int4", {"tp": 2}),
    Case("sm100", "trtllm", "qwen3_moe-int4", {"ep": 3}),
    *_block_fp8("sm100", "trtllm"),
    Case("sm100", "trtllm", "qwen3_moe-fp8_block", {"tp": 2, "engine": "sglang"}),
    *_block_fp8("sm100", "deepgemm", allow_lossy=True),
    *_mxfp4("sm100", "deepgemm"),
    *_mxfp8("sm100", "deepgemm"),
]
