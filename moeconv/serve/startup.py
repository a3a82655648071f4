"""What both loaders do: find the shards, and refuse an engine that was started for others."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from moeconv.checkpoint.model import Model
from moeconv.engines import serving
from moeconv.engines.engine import BackendBinding, Engine
from moeconv.engines.kv_identity import identity_problem
from moeconv.engines.layer_context import EngineArgs
from moeconv.engines.servability import (
    binding_problem,
    layer_context,
    load_problem,
    served_model,
)
from moeconv.errors import MoeconvError, Refusal, abbreviate
from moeconv.parallel import ParallelConfig
from moeconv.serve.activations import EngineActivation
from moeconv.serve.binding import LayerBinding
from moeconv.serve.discovery import named_shards, open_shards, split_revision
from moeconv.serve.layers import EngineLayer
from moeconv.serve.load import fetch_layers
from moeconv.serve.matching import own_layers, source_prefixes, stage_prefixes
from moeconv.serve.rules import as_portable, has_source_configs, mismatch
from moeconv.serve.shared_check import Share, SharedCheck, fetch_shared
from moeconv.serve.single_experts import ask_for_single_experts
from moeconv.serve.slots import Slots
from moeconv.serve.source_check import newest_version, source_problem, source_version
from moeconv.serve.undo import Mismatched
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
class Named:
    """The model for which MOECONV_SHARDS stands in."""

    model: str
    revision: str | None
    version: object  # when it was checked


@dataclass(frozen=True)
class Startup:
    engine: Engine
    location: str  # of the shards: a folder, a Hub id or a URL, as the engine was given it
    revision: str | None
    output: Shards
    sizes: dict[str, int]  # of a folder's files, when it was opened
    named: Named | None = None

    @classmethod
    def open(
        cls, engine: Engine, model: str, revision: str | None, shards: str | None = None
    ) -> "Startup":
        """The model is the shards, unless `shards` or MOECONV_SHARDS names others."""
        if not (shards := shards or named_shards()) or _same_place(shards, model):
            output = open_shards(model, revision)
            startup = cls(engine, model, revision, output, _local_sizes(output))
        else:
            output = open_shards(*(where := split_revision(shards)))
            named = Named(model, revision, source_version(output, model, revision))
            startup = cls(engine, *where, output, _local_sizes(output), named)
            startup._require_source(named)
        if reason := binding_problem(engine, as_portable(startup.manifest)):
            raise Refusal(f"{startup.location} cannot be served. {reason}", code="unservable")
        return startup

    def _require_source(self, named: Named) -> None:
        if problem := source_problem(self.output, named.model, named.revision):
            raise Refusal.of(problem)
        if not self.has_source_configs:
            raise Refusal(
                f"{self.location} needs its own padded or repaired config, not {named.model}'s.",
                f"Unset MOECONV_SHARDS, and give the shards as the model: `{self._command()}`.",
                code="engine_mismatch",
            )
        commit = self.output.store.commit
        logging.getLogger(f"{self.engine.name}.moeconv").info(
            "moeconv: serving the weights of %s from the shards in %s (%s, %s)",
            named.model,
            f"{self.location}@{commit}" if commit and not self.output.store.path else self.location,
            self.manifest.backend,
            self.manifest.parallel.flags,
        )

    @cached_property
    def has_source_configs(self) -> bool:
        self.common_tensors()  # which fetches them and the configs
        return has_source_configs(self.output)

    def require_own_name(self) -> None:
        """For a KV cache store that tells models apart by their paths."""
        if self.named or not (self.output.store.path or self.output.store.streamed):
            return
        if problem := identity_problem(self.location, self.manifest.source.fingerprint):
            raise Refusal.of(problem)

    def still_serves(self, model: str, unpinned: bool = False) -> bool:
        """Whether a reload from this path would give the shards' weights, and they can be read.

        `unpinned`: the reload names no revision, whichever the server was started with.
        """
        try:
            if named := self.named:
                own = _same_place(model, named.model) and named.version == (
                    newest_version(self.output, model)
                    if unpinned and named.revision
                    else source_version(self.output, model, named.revision)
                )
            else:
                own = any(_same_place(model, each) for each in (self.location, self.output.path))
            return own and self._is_as_opened()
        except MoeconvError:
            return False

    def _is_as_opened(self) -> bool:
        """The shards may have been deleted or replaced, or a link may now lead to others."""
        now = open_shards(self.location, self.output.store.commit or self.revision)
        same = self.manifest.files.items() <= now.manifest.files.items()
        return same and self.sizes.items() <= _local_sizes(now).items()

    @property
    def manifest(self) -> Manifest:
        return self.output.manifest

    def own_rank(self, rank: int | None, ranks: int) -> int | None:
        """The folder that a rank will most likely read, before its layers are built."""
        return rank if ranks == self.manifest.parallel.ranks else None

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
        self.require_servable()
        return self.bind(self._match(layers, stage))

    def bind(self, matched: Mapping[str, EngineLayer]) -> list[LayerBinding]:
        """These layers, by prefix."""
        model = served_model(self.output)
        for prefix, layer in matched.items():
            self._compare(prefix, layer)
            self._refuse_wrong_result(model, prefix, layer)
        wanted = (Slots(p, layer.tp_rank, tuple(layer.experts)) for p, layer in matched.items())
        held = {(run.rank, slots.prefix) for slots in wanted for run in slots.runs(self.manifest)}
        if not held:
            return []
        output = fetch_layers(self.output, sorted(held))
        remedy = f"Make shards for this engine and GPU: `{self._reshard()}`."
        portable = serving.bindings(self.engine, as_portable(self.manifest))
        bindings = [
            Mismatched(layer, portable[prefix], output, prefix, remedy, why)
            if (why := self._mismatch(prefix, layer))
            else LayerBinding(layer, self._binding(prefix), output, prefix, remedy)
            for prefix, layer in matched.items()
        ]
        ask_for_single_experts(bindings)
        return bindings

    def require_servable(self) -> None:
        """Decided afresh: this release may serve what the one that wrote the manifest could not."""
        self.common_tensors()  # which fetches them and the configs
        model = served_model(self.output)
        if reason := load_problem(self.engine, as_portable(self.manifest), model, model.config):
            raise Refusal(f"{self.location} cannot be served. {reason}", code="unservable")

    def _binding(self, prefix: str) -> BackendBinding:
        return self.engine.bindings[self.manifest.backend, self.manifest.layers[prefix].format]

    def _mismatch(self, prefix: str, layer: EngineLayer) -> str | None:
        return mismatch(self.engine, self.manifest, prefix, _arch(), layer.backend, self.location)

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
        wanted = own_layers(self.manifest)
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
            f"{serve}, or make other shards with `{self._reshard(ranks)}`",
        )
        config = "Restore the output's config.json, and leave out any override of it"
        require("the number of experts", spec.experts, layer.total_experts, config)
        columns = len(parallel.columns(0, spec))
        if layer.rank_intermediate < columns and not spec.engine_pads:  # it may not count its own
            require("a rank's intermediate size", columns, layer.rank_intermediate, config)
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
        manifest = as_portable(self.manifest) if self._mismatch(prefix, layer) else self.manifest
        context = layer_context(manifest, model, prefix, EngineArgs(manifest.parallel), _arch())
        if wrong := self.engine.wrong_result(context, layer.backend):
            raise Refusal(
                f"{layer.name}: {self.engine.title} cannot run these experts: {wrong}.",
                code="unservable",
            )

    def _reshard(self, flags: str | None = None) -> str:
        where = f"--arch {arch}" if (arch := _arch()) in ARCHS else f"--backend {PORTABLE}"
        flags = flags or self.manifest.parallel.flags
        return f"moeconv shard {flags} {where} --engine {self.engine.name}"

    def _command(self) -> str:
        engine, manifest = self.engine, self.manifest
        if binding_problem(engine, manifest):
            manifest = as_portable(manifest)
        return serving.command(
            engine, manifest, self.location, self.revision, engine.shard_arguments
        )


def _same_place(one: str | Path, other: str | Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _local_sizes(output: Shards) -> dict[str, int]:
    names = output.manifest.files if output.store.path else ()
    return {name: size for name in names if (size := output.store.size(name)) is not None}


def _arch() -> str:
    return arch_of(torch.cuda.get_device_capability())
