"""What both loaders do: find the shards, and refuse an engine that was started for others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from moeconv.checkpoint.model import Model
from moeconv.engines import serving
from moeconv.engines.engine import Engine
from moeconv.engines.layer_context import EngineArgs
from moeconv.engines.servability import (
    binding_problem,
    layer_context,
    load_problem,
    served_model,
)
from moeconv.errors import Refusal, abbreviate
from moeconv.parallel import ParallelConfig
from moeconv.serve.activations import EngineActivation
from moeconv.serve.binding import LayerBinding
from moeconv.serve.discovery import open_shards
from moeconv.serve.layers import EngineLayer
from moeconv.serve.load import fetch_layers
from moeconv.serve.matching import source_prefixes, stage_prefixes
from moeconv.serve.shared_check import Share, SharedCheck, fetch_shared
from moeconv.serve.slots import Slots
from moeconv.shards.manifest import COMMON, Manifest
from moeconv.shards.reading import Shards
from moeconv.targets.gpus import ARCHS, arch_of
from moeconv.targets.portable import PORTABLE

_checked: set[Path] = set()  # by this process and its node, so that a draft need not do it again


def refused_feature(feature: str, remedy: str) -> Refusal:
    return Refusal(
        f"moeconv's shards cannot be served with {feature}.",
        f"{remedy}, or serve the output of `moeconv pad`, which is an ordinary checkpoint.",
        code="unsupported_feature",
    )


@dataclass(frozen=True)
class Startup:
    engine: Engine
    location: str  # a folder or a Hub id, as the engine was given it
    revision: str | None
    output: Shards

    @classmethod
    def open(cls, engine: Engine, location: str, revision: str | None) -> "Startup":
        startup = cls(engine, location, revision, open_shards(location, revision))
        if reason := binding_problem(engine, startup.manifest):
            raise Refusal(f"{location} cannot be served. {reason}", code="unservable")
        return startup

    @property
    def manifest(self) -> Manifest:
        return self.output.manifest

    def own_rank(self, rank: int | None, ranks: int) -> int | None:
        """The folder that a rank will most likely read, before its layers are built."""
        return rank if ranks == self.manifest.parallel.ranks else None

    def require_portable(self, feature: str) -> None:
        if self.manifest.kernel_ready:
            raise Refusal(
                f"Kernel-ready shards cannot be served with {feature}.",
                f"Make others with `moeconv shard {self.manifest.parallel.flags} --backend "
                f"{PORTABLE}`.",
                code="unsupported_feature",
            )

    @cached_property
    def common_folder(self) -> Path:
        """Fetched, with the configs."""
        fetch_shared(self.output)
        return self.output.path / COMMON

    @contextmanager
    def checking(self, share: Share, threads: int, overrides: str, draft: bool) -> Iterator[None]:
        """Around a load: what the engine reads for itself must be as it was written."""
        folder = self.common_folder
        if draft and folder in _checked:
            yield
            return
        check = SharedCheck(self.output, overrides)
        check.require_sound_small_files()
        # Only the last pipeline stage may load a draft.
        with check.hashing_large_files(Share() if draft else share, threads):
            yield
        _checked.add(folder)

    def common_tensors(self) -> list[str]:
        return list(self.output.entries(self.common_folder.name))

    def layer_bindings(
        self, layers: Sequence[EngineLayer], stage: torch.nn.Module | None
    ) -> list[LayerBinding]:
        """One for each converted layer. `stage` is the engine's model, if it has only some."""
        model = self.require_servable()
        matched = self._match(layers, stage)
        for prefix, layer in matched.items():
            self._compare(prefix, layer)
            self._refuse_wrong_result(model, prefix, layer)
        wanted = (Slots(p, layer.tp_rank, tuple(layer.experts)) for p, layer in matched.items())
        held = {(run.rank, slots.prefix) for slots in wanted for run in slots.runs(self.manifest)}
        if not held:
            return []
        output = fetch_layers(self.output, sorted(held))
        remedy = (
            f"These shards are for {self.manifest.backend} on {self.manifest.arch}. Serve them "
            f"with `{self._command()}`. If that is how it was started, this release of "
            f"{self.engine.title} wants another layout: serve the output of `moeconv pad`."
        )
        bindings = serving.bindings(self.engine, self.manifest)
        return [LayerBinding(layer, bindings[p], output, p, remedy) for p, layer in matched.items()]

    def require_servable(self) -> Model:
        """Decided afresh: this release may serve what the one that wrote the manifest could not."""
        manifest, arch = self.manifest, arch_of(torch.cuda.get_device_capability())
        if not manifest.runs_on(arch):
            where = f"--arch {arch}" if arch in ARCHS else f"--backend {PORTABLE}"
            flags = f"{manifest.parallel.flags} {where} --engine {self.engine.name}"
            raise Refusal(
                f"The GPU is {manifest.arch} in {self.location}, but {arch} here.",
                f"Run `moeconv shard {flags}`.",
                code="engine_mismatch",
            )
        self.common_tensors()  # which fetches them and the configs
        model = served_model(self.output)
        if reason := load_problem(self.engine, manifest, model, model.config):
            raise Refusal(f"{self.location} cannot be served. {reason}", code="unservable")
        return model

    def _match(
        self, layers: Sequence[EngineLayer], stage: torch.nn.Module | None
    ) -> dict[str, EngineLayer]:
        matched: dict[str, EngineLayer] = {}
        for layer, prefix in zip(layers, source_prefixes(self.manifest, layers), strict=True):
            if prefix in self.manifest.layers and prefix not in matched:
                matched[prefix] = layer
            elif prefix not in self.manifest.passed_through:
                raise Refusal(
                    f"{self.engine.title} built {layer.name}, for which {self.location} has no "
                    "experts.",
                    "Leave out any override of the model's config.",
                    code="engine_mismatch",
                )
        wanted = list(self.manifest.layers)
        if stage is not None:
            matrices = (name for name, tensor in stage.named_parameters() if tensor.ndim > 1)
            wanted = stage_prefixes(self.manifest, layers, matrices)
        if missing := [prefix for prefix in wanted if prefix not in matched]:
            raise Refusal(
                f"{self.engine.title} built no fused experts for {abbreviate(missing, 2)}.",
                f"Serve with `{self._command()}`, or serve the output of `moeconv pad`.",
                code="engine_mismatch",
            )
        return matched

    def _compare(self, prefix: str, layer: EngineLayer) -> None:
        manifest = self.manifest
        spec, target, parallel = manifest.layers[prefix], manifest.target(prefix), manifest.parallel
        serve = f"Serve with `{self._command()}`"

        def reshard(flags: str = parallel.flags) -> str:
            options = f"--backend {manifest.backend} --engine {self.engine.name}"
            return f"`moeconv shard {flags} {options}`"

        def require(what: str, ours: object, theirs: object, remedy: str) -> None:
            if ours != theirs:
                ours, theirs = (abbreviate(v) if isinstance(v, list) else v for v in (ours, theirs))
                raise Refusal(
                    f"{layer.name}: {what} is {ours} in {self.location}, but {theirs} here.",
                    f"{remedy}.",
                    code="engine_mismatch",
                )

        ranks = ParallelConfig(layer.moe_tp * layer.moe_ep, 1, layer.moe_ep).flags
        require(
            "the experts' TP size",
            parallel.moe_tp,
            layer.moe_tp,
            f"{serve}, or make other shards with {reshard(ranks)}",
        )
        if backend := self.engine.bindings[manifest.backend, spec.format].backend:
            anew = f"`moeconv shard {parallel.flags} --backend {PORTABLE}`"
            require("the backend", backend, layer.backend, f"{serve}, or make others with {anew}")
        if target.engines and self.engine.name not in target.engines:
            require("the engine", manifest.engine, self.engine.name, f"Run {reshard()}")
        config = "Restore the output's config.json, and leave out any override of it"
        require("the number of experts", spec.experts, layer.total_experts, config)
        if target.kernel_ready or layer.rank_intermediate < spec.rank_intermediate:
            size = "a rank's intermediate size"
            require(size, spec.rank_intermediate, layer.rank_intermediate, config)
        # The scalars and the padding are right only for the function that they were made for.
        wanted = EngineActivation.wanted_by(spec.activation)
        if target.kernel_ready and not layer.activation.computes(wanted):
            require(
                "the activation",
                wanted,
                layer.activation,
                "Leave out any override of the model's config. If there is none, "
                f"{self.engine.title} computes another function than these shards were made for: "
                f"make others with --backend {PORTABLE}",
            )

    def _refuse_wrong_result(self, model: Model, prefix: str, layer: EngineLayer) -> None:
        arch, engine_args = (
            arch_of(torch.cuda.get_device_capability()),
            EngineArgs(self.manifest.parallel),
        )
        deployed = layer_context(self.manifest, model, prefix, engine_args, arch)
        if wrong := self.engine.wrong_result(deployed, layer.backend):
            raise Refusal(
                f"{layer.name}: {self.engine.title} cannot run these experts: {wrong}.",
                code="unservable",
            )

    def _command(self) -> str:
        engine = self.engine
        return serving.command(
            engine, self.manifest, self.location, self.revision, engine.shard_arguments
        )
