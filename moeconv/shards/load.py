"""`load_rank`: a rank's layers as torch tensors, and a way to run them."""

import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from moeconv.checkpoint.model import Location
from moeconv.errors import CheckFailed, Refusal, system_errors
from moeconv.experts import LayerSpec
from moeconv.formats.decode import open_device
from moeconv.io.dtypes import storage_dtype
from moeconv.kernels.reference import run_expert
from moeconv.runtime.spans import whole_number
from moeconv.shards.manifest import Manifest
from moeconv.shards.output import Output
from moeconv.targets import Target
from moeconv.targets.rank_tensors import RankTensors
from moeconv.targets.target import stored_name

TORCH_DTYPES = {
    "U8": torch.uint8,
    "I32": torch.int32,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
}


@dataclass(frozen=True)
class RankLayer:
    """One layer of one rank. `tensors` has the kernel's dtypes and strides."""

    prefix: str
    rank: int
    arch: str
    experts: range  # the global ids of those it holds
    layout: RankTensors
    tensors: dict[str, torch.Tensor]

    @property
    def spec(self) -> LayerSpec:
        return self.layout.spec

    @property
    def target(self) -> Target:
        return self.layout.target

    @property
    def device(self) -> torch.device:
        return self.tensors["gemm1_weights"].device

    @property
    def call(self) -> Any:
        """The target's real kernel call."""
        return pkgutil.resolve_name(self.target.call)

    def run(
        self, hidden: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        """This rank's share of the layer's output, in float32; the shares of all ranks add up.

        `hidden` is [tokens, spec.hidden], and the routes are [tokens, top_k], with global ids.
        On a GPU this is the real kernel, and on a CPU the reference.
        """
        if self.device.type == "cpu":
            return self.run_reference(hidden, topk_ids, topk_weights)
        return self.call(self, *self._inputs(hidden, topk_ids, topk_weights))

    def run_reference(
        self, hidden: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        """As `run`, but by the float32 reference on any device."""
        hidden, topk_ids, topk_weights = self._inputs(hidden, topk_ids, topk_weights)
        output = torch.zeros(hidden.shape, device=self.device)
        for expert in self.experts:
            tokens, slots = torch.where(topk_ids == expert)
            if len(tokens):
                x, weights = hidden[tokens].float(), topk_weights[tokens, slots, None].float()
                before, after = (weights, 1) if self.spec.routing.weight_on_input else (1, weights)
                y = run_expert(self.layout, self._stored(expert), x * before)
                output.index_add_(0, tokens, y * after)
        return output

    def _inputs(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> list[torch.Tensor]:
        routes_fit = ids.ndim == 2 and ids.shape == weights.shape and len(ids) == len(hidden)
        if hidden.shape[1:] != (self.spec.hidden,) or not routes_fit:
            raise Refusal(
                f"{self.prefix} takes hidden states [tokens, {self.spec.hidden}] with ids and "
                "weights "
                f"[tokens, top_k], not {list(hidden.shape)}, {list(ids.shape)} and "
                f"{list(weights.shape)}."
            )
        if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < self.spec.experts:
            raise Refusal(
                f"{self.prefix} has experts 0 to {self.spec.experts - 1}; an id is not one."
            )
        return [tensor.to(self.device) for tensor in (hidden, ids, weights)]

    def _stored(self, expert: int) -> dict[str, np.ndarray]:
        """One expert's tensors, as they lie in the file."""
        arrays, transposed = {}, _transposed(self.layout)
        for name, (dtype, _) in self.layout.inventory(1).items():
            tensor = self.tensors[name].mT if name in transposed else self.tensors[name]
            tensor = tensor[expert - self.experts.start] if tensor.ndim else tensor
            raw = tensor.reshape(-1).view(torch.uint8).cpu().numpy()
            arrays[name] = raw.view(storage_dtype(dtype)).reshape(tensor.shape)
        return arrays


def _transposed(layout: RankTensors) -> set[str]:
    parts = [part for part in layout.part_formats if layout.target.stored(part).transposed]
    return {stored_name(gemm, part) for gemm in layout.spec.gemms for part in parts}


def load_layer(
    output: Output, rank: int, prefix: str, device: torch.device, experts: range | None = None
) -> RankLayer:
    """One layer of one rank, or only some of its experts. Checksums are not looked at."""
    stored = output.layer(rank, prefix)
    experts = stored.experts if experts is None else experts
    tensors, transposed = {}, _transposed(stored.tensors)
    for name, entry in stored.entries.items():
        array = stored.read(experts, [name])[name]
        raw = torch.from_numpy(array.reshape(-1).view(np.uint8)).to(device)
        tensor = raw.view(TORCH_DTYPES[entry.dtype]).view(array.shape)
        tensors[name] = tensor.mT if name in transposed else tensor
    return RankLayer(prefix, rank, output.manifest.arch, experts, stored.tensors, tensors)


class Rank(Mapping[str, RankLayer]):
    """A rank's layers, by prefix. Each is read when it is looked up, and is not kept."""

    def __init__(self, output: Output, rank: int, device: torch.device, check: bool) -> None:
        self._output, self._check = output, check
        self.rank, self.device = rank, device

    @property
    def manifest(self) -> Manifest:
        return self._output.manifest

    def __iter__(self) -> Iterator[str]:
        return iter(self.manifest.layers)

    def __len__(self) -> int:
        return len(self.manifest.layers)

    def __contains__(self, prefix: object) -> bool:
        return prefix in self.manifest.layers

    @system_errors()
    def __getitem__(self, prefix: str) -> RankLayer:
        for file in {e.file for e in self._output.layer_entries(self.rank, prefix).values()}:
            if damage := self._output.damage(file, hashed=self._check):
                raise CheckFailed(damage)
        return load_layer(self._output, self.rank, prefix, self.device)


@system_errors()
def load_rank(
    out: Location,
    rank: int,
    device: str | torch.device = "cpu",
    *,
    backend: str | None = None,
    arch: str | None = None,
    check: bool = True,
) -> Rank:
    """A rank's layers, ready for the kernel.

    `backend` and `arch`, if given, are what the caller will run: other shards are refused.
    With `check`, each layer's file is compared with its checksum as it is loaded.
    """
    output = Output.open(out)
    manifest = output.manifest
    if (backend or manifest.backend, arch or manifest.arch) != (manifest.backend, manifest.arch):
        flags = f"--backend {backend or manifest.backend}" + (f" --arch {arch}" if arch else "")
        raise Refusal(
            f"{output.path} holds shards for {manifest.backend} on {manifest.arch}. Make others "
            f"with `moeconv shard {flags}`."
        )
    output.require_rank(rank := whole_number(rank, "The rank"))
    return Rank(output, rank, open_device(device), check)
