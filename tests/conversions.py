"""Every exported checkpoint on every target of its format, and how to judge the shards."""

import shutil
from dataclasses import dataclass

import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file

import moeconv
from moeconv.targets import DEFAULT_ARCHS, TARGETS, Target
from tests.outputs import edit_manifest
from tests.producers import NAMES, exported
from tests.producers.recipes import RECIPES
from tests.upstream import read_layer, read_tensors

TOLERANCE = 1e-5

# The exceptions are listed, not asked of moeconv: any other pair must convert exactly.
_REFUSED = {
    ("qwen3_moe-mixed", "cutile-nvfp4-sm90"): "no cutile kernel for fp8_tensor",
    ("qwen3_moe-w4a16_nvfp4", "cutlass-nvfp4-sm100"): "needs input scales",
    ("qwen3_moe-w4a16_nvfp4", "trtllm-nvfp4-sm100"): "needs input scales",
    ("gpt_oss-nvfp4", "cutile-nvfp4-sm90"): "takes no biases",
}
_LOSSY = {
    ("mixtral-fp8_legacy", "cutlass-fp8_tensor-sm90-sm100"),  # gate and up scales differ
    ("mixtral-fp8_legacy", "portable-fp8_tensor"),
    ("deepseek_v3-fp8_native", "deepgemm-fp8_block-sm100"),  # scales are not powers of two
    ("qwen3_moe-fp8_block", "deepgemm-fp8_block-sm100"),
    ("qwen3_moe-fp8_block_legacy", "deepgemm-fp8_block-sm100"),
    ("qwen3_moe-fp8_native", "deepgemm-fp8_block-sm100"),
}


def usual_arch(target):
    return [arch for arch in target.archs if arch in (*DEFAULT_ARCHS, "any")][-1]


@dataclass(frozen=True)
class Pair:
    name: str
    target: Target

    @property
    def key(self):
        return self.name, self.target.name

    @property
    def case(self):
        return exported(self.name)

    @property
    def refusal(self):
        return _REFUSED[self.key]

    def shard(self, out, **options):
        target = self.target
        flags = {
            "backend": target.backend,
            "arch": usual_arch(target),
            "engine": (target.engines or ("vllm",))[0],
        }
        return moeconv.shard(self.case.path, out, **{"verify": False} | flags | options)

    def awkward_tp(self):
        """The lowest TP size at which an even split would fall inside a scale block."""
        case = self.case
        intermediate = read_layer(case.path, case.prefix, case.format).up.codes.shape[1]
        block = {"fp8_block": 128, "int4_g128": 128, "int4": 32, "mxfp4": 32, "mxfp8": 32}.get(
            case.format, 16
        )
        return next(tp for tp in range(2, 9) if intermediate % (tp * block))


def pairs(names):
    return [Pair(n, t) for n in names for t in TARGETS if t.format.name == RECIPES[n].format]


def for_each(chosen):
    return pytest.mark.parametrize("pair", chosen, ids=lambda pair: "@".join(pair.key))


REFUSED = [pair for pair in pairs(NAMES) if pair.key in _REFUSED]
LOSSY = [pair for pair in pairs(NAMES) if pair.key in _LOSSY]
EXACT = [pair for pair in pairs(NAMES) if pair not in REFUSED + LOSSY]


def error_of(sharded, prefix, answer):
    """The relative error, on the worst token, of the ranks' summed output."""
    routes = [answer[key] for key in ("hidden_states", "topk_ids", "topk_weights")]
    ranks = range(sharded.manifest.moe_tp * sharded.manifest.moe_ep)
    total = sum(moeconv.load_rank(sharded.path, rank)[prefix].run(*routes) for rank in ranks)
    distance, size = (total - answer["output"]).norm(dim=1), answer["output"].norm(dim=1)
    assert size.any() and distance.isfinite().all()
    return torch.where(distance == 0, 0, distance / size).max().item()


def same_bytes(a, b):
    a_bytes, b_bytes = (t.flatten().contiguous().view(torch.uint8) for t in (a, b))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(a_bytes, b_bytes)


def differences_from_upstream(sharded, prefix, layer):
    """Each (rank, tensor) that is not FlashInfer's in name, dtype, shape, strides and bytes."""
    from tests.upstream.targets import expected_tensors  # imports FlashInfer, which is slow

    manifest, differing = sharded.manifest, []
    target = manifest.backend, manifest.arch, manifest.engine
    parallel = {"moe_tp": manifest.moe_tp, "moe_ep": manifest.moe_ep}
    for rank in range(manifest.moe_tp * manifest.moe_ep):
        found = moeconv.load_rank(sharded.path, rank)[prefix].tensors
        wanted = expected_tensors(layer, *target, rank=rank, **parallel)
        for name in sorted(found.keys() | wanted.keys()):
            a, b = found.get(name), wanted.get(name)
            if a is None or b is None or not same_bytes(a, b) or _strides(a) != _strides(b):
                differing.append((rank, name))
    return differing


def _strides(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def write_variant(source, folder, tensors):
    """A checkpoint with the configs of `source`, and these tensors."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(copies, folder / "model.safetensors")
    return folder


def plant(out, rank, prefix, replacements):
    """Replace stored tensors (None removes one) and redo the checksum, as a faulty writer would."""
    replacements = {f"{prefix}.{name}": tensor for name, tensor in replacements.items()}
    (file,) = (f for f in out.glob(f"rank-{rank}/*") if replacements.keys() <= load_file(f).keys())
    tensors = load_file(file) | replacements
    kept = {name: t.contiguous().clone() for name, t in tensors.items() if t is not None}
    save_file(kept, file)
    data = file.read_bytes()
    record = {"bytes": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}
    edit_manifest(out, lambda m: m["files"].update({f"rank-{rank}/{file.name}": record}))


def stored(out, rank, prefix):
    """A rank's tensors of one layer, as the safetensors library reads them."""
    tensors = read_tensors(out / f"rank-{rank}")
    return {n.removeprefix(f"{prefix}."): t for n, t in tensors.items() if n.startswith(prefix)}
