"""GPU architectures and cards: the one table behind `--arch`, `--gpu` and the loaders' check."""

import dataclasses
import re
from dataclasses import dataclass

from moeconv.errors import Refusal


@dataclass(frozen=True)
class Arch:
    cards: dict[str, int]  # each one's memory in GB; `plan` sizes for the first by default
    runs_like: str | None = None  # takes that architecture's targets, where it has none of its own


ANY_ARCH = "any"  # of a target that names no kernel

ARCHS = {
    "sm100": Arch({"B200": 180, "B100": 180, "GB200": 186}),
    "sm103": Arch({"B300": 270, "GB300": 279}, runs_like="sm100"),
    "sm90": Arch(
        {"H100": 80, "H100 NVL": 94, "H200": 141, "H800": 80, "H20": 96, "GH200": 96},
    ),
    "sm120": Arch({"RTX PRO 6000": 96, "RTX PRO 5000": 48, "RTX 5090": 32}),
    "sm121": Arch({"DGX Spark": 128, "GB10": 128}, runs_like="sm120"),
    "sm80": Arch({"A100": 80, "A800": 80, "A30": 24}),
    "sm86": Arch({"A40": 48, "A10": 24, "A10G": 24, "RTX A6000": 48, "RTX 3090": 24}),
    "sm89": Arch({"L40S": 48, "L40": 48, "L20": 48, "L4": 24, "RTX 6000 Ada": 48, "RTX 4090": 24}),
}


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    memory_gb: int


GPUS = [Gpu(name, arch, gb) for arch, row in ARCHS.items() for name, gb in row.cards.items()]


def arch_of(capability: tuple[int, int]) -> str:
    """The name of a CUDA compute capability, whether or not it is in the table."""
    return "sm{}{}".format(*capability)


def usual_gpu(arch: str) -> Gpu:
    return next(gpu for gpu in GPUS if arch in (gpu.arch, ANY_ARCH))


def find_gpu(text: str) -> Gpu:
    """A card as people or `nvidia-smi` name it: "h200", "NVIDIA H100 80GB HBM3", "A100-40GB"."""
    words = [word for word in _words(text) if word not in ("nvidia", "geforce", "hgx")]
    starts = {"".join(words[:count]) for count in range(1, len(words) + 1)}
    found = [gpu for gpu in GPUS if "".join(_words(gpu.name)) in starts]
    if not found:
        raise Refusal(
            f"--gpu {text[:60]} is unknown.",
            f"Choose from {', '.join(gpu.name for gpu in GPUS)}; or give --arch.",
            code="bad_option",
        )
    gpu = max(found, key=lambda gpu: len(gpu.name))
    memory = re.search(r"(?<![a-z0-9])([1-9][0-9]{1,3}) ?gb\b", text.lower())
    return dataclasses.replace(gpu, memory_gb=int(memory[1])) if memory else gpu


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text[:200].lower())
