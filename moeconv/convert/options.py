"""What `plan`, `shard` and `pad` were asked for: checked, and resolved to values."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from moeconv.checkpoint.model import Model
from moeconv.convert.shard_store import source_shards
from moeconv.engines.engine import Engine
from moeconv.engines.layer_context import EngineArgs
from moeconv.engines.serving import ENGINES, find_engine, installed_release
from moeconv.engines.window import parse_release
from moeconv.errors import Refusal, allowed_codes
from moeconv.launch.command import Launch, Pasted
from moeconv.launch.reading import LaunchInput, choosing, in_worker, read_workers
from moeconv.launch.syntax import bad_launch
from moeconv.parallel import ParallelConfig
from moeconv.stores.paths import Location, is_hub_id
from moeconv.targets import BACKENDS, find_target
from moeconv.targets.gpus import ANY_ARCH, ARCHS, Gpu, find_gpu
from moeconv.targets.portable import PORTABLE


class _Default(str):
    """A signature's default. It shows what is usual, and means that nothing was given."""


DEFAULT_SOURCE: str = _Default(".")
DEFAULT_BACKEND: str = _Default(BACKENDS[0])
DEFAULT_ENGINE: str = _Default(next(iter(ENGINES)))


@dataclass(frozen=True, kw_only=True)
class ForRelease:
    """A result that answers for one release of the engine."""

    engine_version: str | None = None
    engine_version_from: str | None = None  # "option", "image", "installed" or "newest"
    engine_version_known: bool = True  # whether it is in the window


@dataclass(frozen=True)
class Options:
    source: Location
    revision: str | None
    parallel: ParallelConfig  # of the output, which may have fewer ranks than the launch command
    engine: Engine
    engine_given: bool
    backend: str | None  # None until one is chosen
    chosen_by: Literal["user", "moeconv", "source"]  # the backend
    arch: str | None
    gpu: Gpu | None
    launch: Launch | None
    allow: frozenset[str]
    align: int = 1
    align_hidden: int = 1
    activation: str | None = None
    shards: bool = True  # or an ordinary checkpoint, padded
    release_from: str = "newest"
    # The other workers of its launch: those that the output is to serve too, and the rest.
    peers: tuple["Options", ...] = ()
    apart: tuple["Options", ...] = ()

    @classmethod
    def of(
        cls,
        source: Location,
        revision: str | None = None,
        sizes: tuple[int | None, int | None, int | None] = (None, None, None),
        backend: str | None = None,
        arch: str | None = None,
        engine: str | None = None,
        gpu: str | None = None,
        launch: LaunchInput | None = None,
        allow: Iterable[str] = (),
        engine_version: str | None = None,
        converts: bool = True,
    ) -> "Options":
        """From a public function's arguments. `sizes` are those of TP, DP and EP."""
        codes = allowed_codes(allow)
        launches = [None] if launch is None else _of_one_model(read_workers(launch))
        first, *peers = (
            cls._of(
                source, revision, sizes, backend, arch, engine, gpu, each, codes, engine_version
            )
            for each in launches
        )
        options = replace(first, peers=tuple(peers))
        if converts:
            options.require_servable()
        return options

    def require_servable(self) -> None:
        """Refuses a command that could serve no output, whatever the model."""
        for launch in filter(None, (each.launch for each in self.workers)):
            syntax, settings = launch.syntax, launch.settings
            if flaws := [*syntax.against_outputs(settings), *syntax.conflicts(settings)]:
                error = Refusal.of(flaws[0].problem)
                raise in_worker(launch.name, error) if launch.name else error

    @classmethod
    def _of(
        cls,
        source: Location,
        revision: str | None,
        sizes: tuple[int | None, int | None, int | None],
        backend: str | None,
        arch: str | None,
        engine: str | None,
        gpu: str | None,
        pasted: Pasted | None,
        codes: frozenset[str],
        engine_version: str | None,
    ) -> "Options":
        location, backend, engine = map(_given, (source, backend, engine))
        command: Launch | None = None
        if pasted is None:
            found, origin = _release(engine or DEFAULT_ENGINE, engine_version)
            parallel = ParallelConfig.typed(*sizes)
            if backend in found.other_kernels:  # portable shards, and a command that names it
                command, backend = Launch.of_kernel(found, parallel, backend), PORTABLE
                if command.engine_args.parallel != parallel:
                    raise Refusal(
                        f"{found.title} has no flags for {parallel.flags}.",
                        f"Give --ep {parallel.ranks}, or no --ep.",
                        code="unservable",
                    )
        else:
            _require_alone(pasted, sizes, engine, gpu or arch)
            found, origin = _release(pasted.engine.name, engine_version, pasted.image_release)
            command = replace(pasted, engine=found, release_given=origin == "option")
            parallel = pasted.engine_args.parallel
            location = pasted.source() if location is None else location
            if is_hub_id(location) and location == pasted.settings.values.get("model"):
                revision = revision or pasted.settings.get("revision")
        backend, card = _own_name(backend), None if gpu is None else find_gpu(gpu)
        return cls(
            source="." if location is None else location,
            revision=revision,
            parallel=parallel,
            engine=found,
            engine_given=engine is not None,
            backend=backend,
            chosen_by="user" if backend else "moeconv",
            arch=_arch_of(card, arch),
            gpu=card,
            launch=command,
            allow=codes,
            release_from=origin,
        )

    @property
    def workers(self) -> list["Options"]:
        """One for each that the launch starts, as if it were alone."""
        alone = replace(self, peers=(), apart=())
        own = ("revision", "parallel", "engine", "launch", "release_from")
        return [
            replace(alone, **{name: getattr(each, name) for name in own})
            for each in (self, *self.peers, *self.apart)
        ]

    @property
    def release(self) -> dict[str, Any]:
        """The fields of a `ForRelease`."""
        return {
            "engine_version": self.engine.release,
            "engine_version_from": self.release_from,
            "engine_version_known": self.engine.known,
        }

    @property
    def engine_args(self) -> EngineArgs | None:
        return self.launch.engine_args if self.launch else None

    def for_model(self, model: Model) -> "Options":
        """With what the source settles. Shards keep their choices wherever these make none."""
        shards = source_shards(model.store)
        activation = self.activation or (shards.manifest.activation_override if shards else None)
        options = replace(self, activation=activation)
        if self.launch:
            launch = self.launch.for_model(model.config)
            return replace(options, launch=launch, parallel=_stored_sizes(model, launch))
        if not shards:
            return options
        old = shards.manifest
        if not self.engine_given:
            asked = self.engine.release if self.release_from == "option" else None
            engine, origin = _release(old.engine, asked)
            options = replace(options, engine=engine, release_from=origin)
        backend, name = self.backend or old.backend, options.engine.name
        targets = (find_target(backend, old.arch, name, s.format) for s in old.layers.values())
        if self.arch or not all(targets):
            return options
        named = self.backend or old.unservable  # unservable shards had theirs named
        chosen_by: Literal["user", "source"] = "user" if named else "source"
        return replace(options, backend=backend, arch=old.arch, chosen_by=chosen_by)


def _given(value: Any) -> Any:
    return None if isinstance(value, _Default) else value


def _of_one_model(launches: list[Pasted]) -> list[Pasted]:
    def model(launch: Pasted) -> tuple[str, ...]:
        return tuple(str(launch.settings.written(name)) for name in ("model", "revision"))

    alike = [launch for launch in launches if model(launch) == model(launches[0])]
    if others := [launch.name for launch in launches if model(launch) != model(launches[0])]:
        raise bad_launch(
            f"The workers {launches[0].name} and {others[0]} serve different models.",
            f"Take one model at a time, as with {choosing(alike)}.",
        )
    return launches


def _release(name: str, asked: str | None, of_image: str | None = None) -> tuple[Engine, str]:
    """The release that is planned for, and where that came from."""
    newest = find_engine(name)
    if asked is not None:
        if len(asked) > 100 or not parse_release(asked):
            raise Refusal(
                "--engine-version is not a release's number.",
                f"Give one such as {newest.release}, or leave it out.",
                code="bad_option",
            )
        return find_engine(name, asked), "option"
    if of_image:
        return find_engine(name, of_image), "image"
    if installed := installed_release(name):
        return find_engine(name, installed), "installed"
    return newest, "newest"


def _require_alone(
    launch: Pasted, sizes: tuple[int | None, ...], engine: str | None, gpu: str | None
) -> None:
    if any(size is not None for size in sizes) or engine not in (None, launch.engine.name):
        raise Refusal(
            "--launch gives the engine and the sizes.",
            "Leave out --tp, --dp, --ep and --engine.",
            code="bad_option",
        )
    if gpu is None:
        raise Refusal(
            "The engine picks its kernel by the GPU.",
            "With --launch, give --gpu too.",
            code="bad_option",
        )


def _own_name(backend: str | None) -> str | None:
    """An engine's name for a kernel that moeconv has layouts for means moeconv's name."""
    if backend is None or backend in BACKENDS:
        return backend
    names = {b.backend: own for e in ENGINES.values() for (own, _), b in e.bindings.items()}
    if backend not in names:
        raise _unknown("--backend", backend, BACKENDS)
    return names[backend]


def _arch_of(gpu: Gpu | None, arch: str | None) -> str | None:
    if arch and arch not in (*ARCHS, ANY_ARCH):
        raise _unknown("--arch", arch, (*ARCHS, ANY_ARCH))
    if gpu and arch not in (None, ANY_ARCH, gpu.arch, ARCHS[gpu.arch].runs_like):
        raise Refusal(
            f"--gpu {gpu.name} is {gpu.arch}, not {arch}.", "Leave out --arch.", code="bad_option"
        )
    return gpu.arch if gpu else arch


def _unknown(flag: str, value: str, choices: Iterable[str]) -> Refusal:
    return Refusal(
        f"{flag} {value[:40]} is unknown.", f"Choose from {', '.join(choices)}.", code="bad_option"
    )


def _stored_sizes(model: Model, launch: Launch) -> ParallelConfig:
    """With redundant experts, ranks may outnumber the experts. Each expert is stored once."""
    model.require_experts()
    engine, parallel = launch.engine, launch.engine_args.parallel
    experts = min(layer.experts for layer in model.layers.values())
    if parallel.ep <= experts:
        return parallel
    if not engine.more_ranks_than_experts:
        raise bad_launch(
            f"{engine.title} takes no more ranks than the {experts} experts.", "Use fewer."
        )
    redundant = launch.engine_args.redundant_experts
    if redundant is not None and parallel.ep > experts + redundant:
        raise bad_launch(
            f"--launch spreads {experts + redundant} experts over {parallel.ep} ranks.",
            f"Use fewer ranks, or EPLB with {parallel.ep - experts} redundant experts.",
        )
    return ParallelConfig(parallel.moe_tp * experts, 1, experts)
