"""A user's launch, for shards that exist and are being moved: `push` and `pull` print it."""

from dataclasses import dataclass, replace
from pathlib import Path

from moeconv.checkpoint.experts.scalars import Scalars, read_scalars
from moeconv.checkpoint.model import read_model
from moeconv.convert.draft import Plan, plan_of
from moeconv.convert.options import Options
from moeconv.convert.shard_store import ShardStore
from moeconv.convert.verdict import Launched
from moeconv.convert.workers import launched
from moeconv.errors import Refusal
from moeconv.launch.command import Pasted
from moeconv.launch.reading import LaunchInput, choosing
from moeconv.shards.reading import Shards
from moeconv.targets.gpus import ANY_ARCH


def launch_options(
    shards: Shards, launch: LaunchInput, gpu: str | None, engine_version: str | None
) -> Options:
    """Refuses a command that these shards cannot serve. By default the GPU is their own."""
    manifest, sizes = shards.manifest, (None, None, None)
    arch = None if gpu else manifest.arch
    given = Options.of(shards.label, None, sizes, None, arch, None, gpu, launch, (), engine_version)
    config, workers = shards.served_config(), []
    for each in given.workers:
        assert isinstance(each.launch, Pasted)
        # A source whose values had to be changed is one that the stock engine gets wrong.
        command = replace(each.launch, keeps_model=not manifest.changes).for_model(config)
        own = replace(each, launch=command, parallel=manifest.parallel)
        workers.append(replace(own, arch=None if each.arch == ANY_ARCH else each.arch))
    launches = [each.launch for each in workers if each.launch]
    served = [each for each in launches if each.engine_args.parallel.moe_tp == manifest.moe_tp]
    if other := next((each for each in launches if each not in served), None):
        raise Refusal(
            f"The experts' TP size is {manifest.moe_tp} in {shards.label}, but "
            f"{other.engine_args.parallel.moe_tp} in {other.name or '--launch'}.",
            f"Give {choosing(served)}." if served else "Make other shards with `moeconv shard`.",
            code="engine_mismatch",
        )
    return replace(workers[0], peers=tuple(workers[1:]))


@dataclass(frozen=True)
class Relaunch:
    """It is judged as `shard` judges it, so that it gets the same form."""

    plan: Plan
    scalars: dict[str, Scalars]

    @classmethod
    def of(cls, shards: Shards, options: Options) -> "Relaunch":
        """They must have every rank, though no weight is read."""
        model, manifest = read_model(ShardStore(shards)), shards.manifest
        plans = [plan_of(model, each, manifest) for each in options.workers]
        problem = next(filter(None, (each.problem for each in plans)), None)
        plan = replace(plans[0], options=options, manifest=manifest, problem=problem)
        return cls(plan, {p: read_scalars(model.store, x) for p, x in model.layers.items()})

    def at(self, location: Path | str) -> Launched | None:
        """A folder, a bucket's URL, or a Hub id with any `@commit`."""
        said = launched(self.plan, location, self.scalars)
        if said and said.stock == "right" and self.plan.manifest.changes:
            return replace(said, stock="unknown", stock_reason="the shards have other values")
        return said
