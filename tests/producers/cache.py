"""Where exported checkpoints are kept, and when they are made again."""

import functools
import hashlib
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock
from safetensors import safe_open

from .recipes import RECIPES
from .toolchains import REPOSITORY, pins, run_module


@dataclass(frozen=True)
class Exported:
    """A checkpoint, and what the routed experts of its last layer give for 16 tokens.

    `answer` holds `hidden_states`, `router_logits`, `topk_ids`, `topk_weights` and `output`.
    Activations are not quantized, shared experts are left out, and every expert gets a token.
    """

    name: str
    format: str
    path: Path  # shared between tests: copy it before changing it
    prefix: str
    answer: dict = field(repr=False)


@dataclass(frozen=True)
class Order:
    name: str
    sizes: dict = field(default_factory=dict)

    @property
    def label(self):
        return "-".join([self.name, *(f"{key}{size}" for key, size in self.sizes.items())])

    @property
    def folder(self):
        recipe = RECIPES[self.name]
        inputs = repr((recipe, pins(recipe.toolchain), _code(recipe.producer)))
        return _root() / f"{self.label}.{hashlib.sha256(inputs.encode()).hexdigest()[:10]}"


def exported(name, *, hidden=None, intermediate=None, experts=None):
    """The checkpoint called `name`, with the given sizes in place of the recipe's."""
    if os.environ.get("MOECONV_TEST_QUICK"):  # even if it is cached: a fresh clone has no cache
        raise RuntimeError(f"The quick tier may use no exporter, and {name} needs one.")
    sizes = {"hidden": hidden, "intermediate": intermediate, "experts": experts}
    order = Order(name, {key: size for key, size in sizes.items() if size is not None})
    recipe = RECIPES[name]
    if not order.folder.exists():
        # Importing a producer takes longer than several exports, so make its others too.
        fill(recipe.toolchain, [order] if order.sizes else [Order(other) for other in RECIPES])
    with safe_open(order.folder / "answer.safetensors", "pt") as file:
        answer = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return Exported(name, recipe.format, order.folder / name, file.metadata()["prefix"], answer)


def fill(toolchain, orders):
    """Make those of `orders` that belong to `toolchain` and are not in the cache."""
    _root().mkdir(parents=True, exist_ok=True)
    with FileLock(_root() / f"{toolchain}.lock"):
        missing = [
            order
            for order in orders
            if RECIPES[order.name].toolchain == toolchain and not order.folder.exists()
        ]
        for order in missing:
            for outdated in _root().glob(f"{order.label}.*"):
                shutil.rmtree(outdated)
        if missing:
            jobs = [(order.name, order.sizes, str(order.folder)) for order in missing]
            run_module(toolchain, f"{__package__}.make", json.dumps(jobs))


def _root():
    default = REPOSITORY / ".cache" / "checkpoints"
    return Path(os.environ.get("MOECONV_TEST_CACHE") or default).resolve()


@functools.cache
def _code(producer):
    """The source that decides a checkpoint's bytes."""
    modules = ("make", "models", "shrunken", "weights", "answer", f"by_{producer}")
    return [Path(__file__).with_name(f"{module}.py").read_text() for module in modules]
