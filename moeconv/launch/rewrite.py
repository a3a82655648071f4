"""`--launch`: what `plan`, `shard` and `pad` take from a launch command, and say of it."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.checkpoint.model import Model
from moeconv.convert.target_choice import DEFAULT_BACKEND, DEFAULT_ENGINE, DEFAULT_SOURCE, Request
from moeconv.convert.verdict import scale_faults, stock_verdict
from moeconv.engines.configs import quant_config
from moeconv.engines.engine import Engine
from moeconv.engines.serving import ENGINES
from moeconv.errors import Refusal
from moeconv.launch.choice import Choice, choose
from moeconv.launch.command import Launch, parse_launch
from moeconv.launch.credentials import without_secrets
from moeconv.launch.overrides import override_changes
from moeconv.launch.shell import holds_secret, quoted
from moeconv.launch.source_flags import SourceFlags
from moeconv.parallel import ParallelConfig
from moeconv.shards.manifest import Manifest
from moeconv.stores.paths import Location, is_hub_id, user_path
from moeconv.targets import BACKENDS
from moeconv.targets.portable import PORTABLE


@dataclass(frozen=True)
class Launched:
    kernel: str  # the engine's name for the one that it will run
    why: str  # this target was chosen
    stock: str  # with the source, the unmodified engine is "right", "refuses", "wrong" or "unknown"
    stock_reason: str
    notes: list[str]  # what the engine changes, and what is lost
    serve_command: str


@dataclass(frozen=True)
class Asked:
    """A command's arguments, completed from its launch command if it has one."""

    source: Location
    revision: str | None
    parallel: ParallelConfig
    request: Request
    launch: Launch | None = None
    pasted: bool = False  # False if it was made up, to carry the engine's name for a backend
    choice: Choice | None = None

    @classmethod
    def of(
        cls,
        source: Location,
        revision: str | None,
        sizes: tuple[int | None, int | None, int | None],
        request: Request,
        launch: str | None,
    ) -> "Asked":
        request = _own_backend_name(request)
        if launch is None:
            return _without_launch(cls(source, revision, ParallelConfig.typed(*sizes), request))
        parsed = parse_launch(launch)
        engine = parsed.engine.name if request.engine is DEFAULT_ENGINE else request.engine
        if sizes != (None, None, None) or engine != parsed.engine.name:
            raise Refusal(
                "--launch gives the engine and the sizes.",
                "Leave out --tp, --dp, --ep and --engine.",
                code="bad_option",
            )
        if request.gpu is None and request.arch is None:
            raise Refusal(
                "The engine picks its kernel by the GPU.",
                "With --launch, give --gpu too.",
                code="bad_option",
            )
        if source is DEFAULT_SOURCE:
            source = parsed.settings.get("model")
            if not source:
                start = " ".join(parsed.engine.serve)
                raise Refusal(
                    "--launch names no model that moeconv can find.",
                    f"Give it as SRC, or put it after `{start}`.",
                    code="bad_launch",
                )
            _require_here(str(source), parsed)
        if is_hub_id(source) and source == parsed.settings.values.get("model"):
            revision = revision or parsed.settings.get("revision")
        return cls(source, revision, parsed.engine_args.parallel, request, parsed, pasted=True)

    def settled(self, model: Model) -> "Asked":
        """With the request that suits this model."""
        if not self.launch:
            return dataclasses.replace(self, request=self.request.continuing(model.store))
        activation = self.request.continuing(model.store).activation
        launch = self.launch.for_model(model.config)
        choice = choose(model, dataclasses.replace(self.request, activation=activation), launch)
        return dataclasses.replace(
            self, request=choice.request, parallel=choice.parallel, launch=launch, choice=choice
        )

    def launched(
        self,
        model: Model,
        folder: Path,
        draft: Manifest,
        scalars: Mapping[str, Scalars] | None = None,
        shards: bool = True,
    ) -> Launched | None:
        """Refuses an output that the command could not serve. `scalars`: if they have been read."""
        if not (self.launch and self.choice):
            return None
        if draft.unservable:
            raise Refusal(
                f"That command could not serve the output. {draft.unservable}", code="unservable"
            )
        launch, choice, engine = self.launch, self.choice, self.launch.engine
        shared = "shared" in model.passed_through.values()
        changes = engine.syntax.updated(launch.settings)
        if shards:
            changes |= engine.syntax.for_shards(launch.settings, shared)
        if draft.repairs or (shards and quant_config.is_foreign(model.config)):
            changes["quantization"] = None  # the output's config may have another name for it
        if not self.pasted:
            changes["served-model-name"] = None
        pinned, said = _kept_kernel(engine, choice)
        changes |= pinned
        elsewhere = launch.in_container or launch.changes_folder
        location = str(folder.absolute() if elsewhere else folder)
        source_flags = SourceFlags(launch, model)
        changes |= source_flags.changes(location)
        changes |= override_changes(engine.syntax, launch.settings, model.config)
        stock = stock_verdict(engine, choice.deployed, model, draft, scalars)
        if not shards:
            _require_fixed_by_padding(engine, choice, model, scalars or {})
        kernel_ready = shards and choice.request.backend != PORTABLE
        notes = [
            note
            for d in choice.deployed
            for note in engine.notes(dataclasses.replace(d, kernel_ready=kernel_ready), changes)
        ]
        notes += [*said, *launch.notes(), *source_flags.notes()]
        command, variables = without_secrets(
            launch.for_output(location, changes), launch.program_span
        )
        if variables:
            notes.append(
                "The command's secrets are not repeated. Before you run it, set "
                f"{', '.join(variables)} in the shell."
            )
        return Launched(choice.kernel, choice.why, *stock, list(dict.fromkeys(notes)), command)


def _require_here(model: str, launch: Launch) -> None:
    """The command's model must mean the same to moeconv as to the engine."""
    if is_hub_id(model):
        return
    if holds_secret(model) and not os.path.exists(model):  # any later message would repeat it
        raise Refusal(
            "--launch serves a model that is neither a folder nor a Hub id.",
            "Give the checkpoint's folder on this machine as SRC.",
            code="unsupported_location",
        )
    path, remedy = user_path(model), "Give the checkpoint's folder on this machine as SRC."
    if launch.in_container and not path.exists():
        raise Refusal(
            f"--launch serves {model}, a path in the container.", remedy, code="bad_launch"
        )
    if launch.changes_folder and not path.is_absolute():
        raise Refusal(
            f"--launch serves {model} from another folder than this.", remedy, code="bad_launch"
        )


def _kept_kernel(engine: Engine, choice: Choice) -> tuple[dict[str, str], list[str]]:
    """Where padding would have the engine pick another: the change that prevents it, and a note."""
    flag, kernels = engine.backend_flag, set(map(engine.kernel, choice.deployed))
    if all(engine.kernel(d.padded()) == engine.kernel(d) for d in choice.deployed):
        return {}, []
    if len(kernels) > 1:
        return {}, [f"Padded, some layers get another kernel, and one {flag} cannot suit them all."]
    return {flag.removeprefix("--"): choice.kernel}, [
        f"{flag} {choice.kernel} keeps the kernel that the source gets. Padded experts fit others "
        "too: name one in --launch to have it."
    ]


def _require_fixed_by_padding(
    engine: Engine, choice: Choice, model: Model, scalars: Mapping[str, Scalars]
) -> None:
    padded = engine.stock_outcome(
        [d.padded() for d in choice.deployed], scale_faults(model, scalars)
    )
    if padded.outcome == "wrong":
        raise Refusal(
            f"{engine.title} would be silently wrong with a padded checkpoint too: "
            f"{padded.reason}.",
            "Use `moeconv shard`.",
            code="unservable",
        )


def _own_backend_name(request: Request) -> Request:
    """An engine's name for a kernel that moeconv has layouts for means moeconv's name."""
    names = {b.backend: own for e in ENGINES.values() for (own, _), b in e.bindings.items()}
    own = request.backend in BACKENDS or request.backend not in names
    return request if own else dataclasses.replace(request, backend=names[request.backend])


def _without_launch(asked: Asked) -> Asked:
    """Its name for any other kernel means portable shards, and a command that names the kernel."""
    request, engine = asked.request, ENGINES.get(asked.request.engine)
    if request.backend is DEFAULT_BACKEND or not engine or request.backend in BACKENDS:
        return asked
    if request.backend not in engine.syntax.backends:
        return asked
    arguments = *engine.parallel_arguments(asked.parallel), engine.backend_flag, request.backend
    launch = parse_launch(" ".join(map(quoted, (*engine.serve, "model", *arguments))))
    return dataclasses.replace(
        asked, request=dataclasses.replace(request, backend=PORTABLE), launch=launch
    )
