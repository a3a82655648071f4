"""Checks of the files beside a source's weights."""

from collections.abc import Collection

from moeconv.checkpoint.files.small_files import is_read_by_engines
from moeconv.checkpoint.model import Model
from moeconv.convert.shard_store import source_shards
from moeconv.errors import abbreviate, let_through
from moeconv.errors.problems import Problem
from moeconv.shards.manifest import is_output_file, is_tensor_file
from moeconv.shards.shared_files import unlisted_files
from moeconv.stores.digests import fails_its_digest


def check_source_files(model: Model, allow: Collection[str]) -> list[str]:
    """Refuse a source whose output would lack, or spoil, a file that an engine reads.

    Returns the codes that were let through.
    """
    return let_through([*uncarried_files(model), *edited_files(model)], allow)


def uncarried_files(model: Model) -> list[Problem]:
    has_code = "auto_map" in model.config.root  # which may import any module beside it
    problems = [
        problem
        for name, problem in model.uncarried.items()
        if is_read_by_engines(name) or (has_code and name.endswith(".py"))
    ]
    for name in filter(is_read_by_engines, model.small_files):
        if is_tensor_file(name) or not is_output_file(name):
            cause = f"{name} is in a folder whose name an output needs for itself."
            problems.append(Problem("file_not_carried", cause, "Rename that folder, or move it."))
    output = source_shards(model.store)
    if output and (added := unlisted_files(output.store, output.manifest.files)):
        cause = f"{abbreviate(added)} in {output.label} is no part of those shards."
        remedy = "Move it away. To add a file, add it to their source, or to what `merge` gives."
        problems.append(Problem("file_not_carried", cause, remedy))
    return problems


def edited_files(model: Model) -> list[Problem]:
    """If any differs from the digest that the Hub gave, the store no longer claims a commit."""
    store, names = model.store, [*model.small_files, *filter(None, [model.weights.index])]
    if edited := [name for name in names if fails_its_digest(store, name)]:
        store.commit = None
    return [
        Problem(
            "edited_file",
            f"{name} is damaged, or was edited: it does not match the digest that the Hub gave.",
            "Get it again with `hf download --force-download`.",
        )
        for name in filter(is_read_by_engines, edited)
    ]
