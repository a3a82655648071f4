"""The flags that decide whether an engine starts, beyond what they ask of the experts."""

from collections.abc import Mapping
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version


@dataclass(frozen=True)
class FlagFacts:
    """Each flag goes by its long name."""

    # The names that a flag takes, under the releases that take them: "" is all, or as ">=0.29".
    names: Mapping[str, Mapping[str, str]]
    stages: str  # of the pipeline
    offloading: tuple[str, ...]  # these keep weights off the GPU
    context_parallel: tuple[str, ...]  # with these, attention has fewer ranks than TP says
    plain_kernels: Mapping[str, str]  # by format: one that runs on every GPU, and is seldom fastest
    # Of --load-format: those that read a checkpoint as moeconv does, and the rest.
    loaders: tuple[str, ...]
    other_loaders: tuple[str, ...]
    bucket_loaders: tuple[str, ...] | None  # the only ones for a model in a bucket, if it has such
    other_methods: tuple[str, ...]  # of --quantization, that it may take over a config's own
    overruling: tuple[str, ...] = ()  # the model types for which it ignores that flag

    def taken(self, flag: str, release: str | None = None) -> list[str]:
        """By that release, or by any."""
        version = release and Version(release).base_version
        rows = self.names[flag].items()
        kept = (row for releases, row in rows if not version or version in SpecifierSet(releases))
        return " ".join(kept).split()
