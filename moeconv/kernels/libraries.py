"""Whether this machine can run a kernel, and whether it would first have to build one."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from moeconv.errors import abbreviate
from moeconv.targets.gpus import ARCHS, arch_of

_NO_BUILDS = ("FLASHINFER_DISABLE_JIT", "FLASHINFER_NO_DOWNLOAD")


@dataclass(frozen=True)
class Library:
    name: str
    module: str
    install: str
    # FlashInfer's compiled module for this kernel, where building it takes minutes or hours.
    # "{sm}" stands for the GPU's compute capability. None: each size is compiled on use.
    built_module: str | None = None
    usable: Callable[[], bool] = lambda: True

    def version(self) -> str:
        return str(importlib.import_module(self.module).__version__)

    def unavailable_reason(self) -> str | None:
        """What stops this library from running here, if anything."""
        try:
            importlib.import_module(self.module)
            if self.usable():
                return None
            cause = "a part of it is missing"
        except Exception as error:  # a binary built for another torch fails in many ways
            cause = f"{type(error).__name__}: {error}"
        return f"{self.name}, which does not load ({cause}); install it with: {self.install}"

    def long_build(self, device: torch.device) -> str | None:
        """The module that the first call may have to compile, if it is not installed ready-built.

        One in FlashInfer's JIT cache does not count: ninja rebuilds that when it finds it stale.
        """
        if self.built_module is None:
            return None
        from flashinfer.jit import env

        major, minor = torch.cuda.get_device_capability(device)
        name = self.built_module.format(sm=120 if major == 12 else f"{major}{minor}")
        return None if env.get_aot_artifacts(name) else name


def flashinfer(built_module: str) -> Library:
    return Library(
        "FlashInfer", "flashinfer", "pip install 'flashinfer-python>=0.7.6,<0.8'", built_module
    )


def gpu_problem(arch: str, device: torch.device, runs_on: Callable[[str], bool]) -> str | None:
    """The GPU that shards for `arch` need, unless they run on `device`'s architecture."""
    wanted = f"an {arch} GPU ({abbreviate(list(ARCHS[arch].cards), 3)})"
    if not torch.cuda.is_available():
        return f"{wanted}, and torch {torch.__version__} finds no GPU"
    if not runs_on(found := arch_of(torch.cuda.get_device_capability(device))):
        return f"{wanted}, and the {torch.cuda.get_device_name(device)} is {found}"
    return None


@contextmanager
def no_long_builds() -> Iterator[None]:
    """Make FlashInfer raise where it would compile a module or download a kernel."""
    before = {name: os.environ.get(name) for name in _NO_BUILDS}
    os.environ.update(dict.fromkeys(_NO_BUILDS, "1"))
    try:
        yield
    finally:
        for name, value in before.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})
