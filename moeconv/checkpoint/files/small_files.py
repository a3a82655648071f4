"""The files beside a checkpoint's weights: which are carried, and which an engine reads."""

import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from moeconv.checkpoint.files.config import CONFIG, Config
from moeconv.checkpoint.files.weights import Weights, holds_weights
from moeconv.errors import Refusal
from moeconv.errors.problems import Problem
from moeconv.io import limits
from moeconv.io.jsonfile import parse_object, read_json_bytes
from moeconv.stores.store import Store, is_inner_path, leads_elsewhere, local_file, read_whole

TEMPLATES = "additional_chat_templates"

_LOG = re.compile(r".*\.(log|out|err)(\.[0-9]+)?", re.IGNORECASE)
_DEEPEST = 3  # folders within folders

# What transformers, vLLM and SGLang look for in a model's folder.
_READ_BY_ENGINES = """
    config.json hf_quant_config.json quant_config.json quantize_config.json params.json
    generation_config.json adapter_config.json modules.json sentence_*_config.json
    dspark_config.json *processor_config.json chat_template.json chat_template.jinja
    tokenizer.json tokenizer_config.json tokenizer.model tokenizer.model.v* tekken.json
    added_tokens.json special_tokens_map.json vocab.json vocab.txt merges.txt
    *.tiktoken tiktoken.model spiece.model sentencepiece*.model
    configuration_*.py modeling_*.py tokenization_*.py *processing_*.py
""".split()  # noqa: SIM905 (a list of so many would fill a screen)
# A subfolder may hold a model of its own, such as a draft or an audio tokenizer.
_READ_IN_SUBFOLDERS = ("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.jinja", "*.py")
# Publishers keep the same weights there, for other runtimes.
_OTHER_RUNTIMES = ("original", "metal", "onnx", "openvino", "coreml")


def is_read_by_engines(name: str) -> bool:
    """Of a carried file, by its path in the model's folder."""
    folder, _, base = name.lower().rpartition("/")
    patterns = (*_READ_BY_ENGINES, *_READ_IN_SUBFOLDERS) if folder else _READ_BY_ENGINES
    return any(fnmatch.fnmatchcase(base, pattern) for pattern in patterns)


def is_log(path: Path) -> bool:
    """Whether a file is named like a log, or takes this process's own output."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return True
    return bool(_LOG.fullmatch(path.name))


def find_small_files(
    store: Store, weights: Weights, config: Config
) -> tuple[list[str], dict[str, Problem]]:
    """Those to carry, and those that cannot be. Hidden files and logs are passed over."""
    names = [name for name in store.names() if not holds_weights(name)]
    for folder in store.folders():
        if not any(file.startswith(f"{folder}/") for file in weights.headers):
            names += _model_files(store, folder, config)
    names = [name for name in names if name not in weights.headers and _is_kept(store, name)]
    fact = f"{store.label} has {len(names):,} files beside its weights"
    remedy = "Move out those that are no part of the model."
    limits.require(len(names), limits.SMALL_FILES, fact, remedy)
    problems = {name: problem for name in names if (problem := _problem(store, name))}
    return [name for name in names if name not in problems], problems


def _is_hidden(path: str) -> bool:
    return Path(path).name.startswith((".", "__pycache__"))


def _is_kept(store: Store, name: str) -> bool:
    log = is_log(path) if (path := local_file(store, name)) else _LOG.fullmatch(name)
    return not (log or _is_hidden(name))


def _model_files(store: Store, folder: str, config: Config) -> list[str]:
    """A subfolder's files, if an engine may read it: it has a config, templates or a package."""
    if _is_hidden(folder) or folder.lower() in _OTHER_RUNTIMES:
        return []
    try:
        held = {Path(name).name for name in store.names(folder)}
    except PermissionError:  # as lost+found is; an engine could not read it either
        return []
    if folder != TEMPLATES and not held & {CONFIG, "__init__.py", "tokenizer_config.json"}:
        # The model's own code may import from a folder that is no package.
        has_code = "auto_map" in config.root and _is_imported(store, folder)
        return [name for name in _walk(store, folder) if name.endswith(".py")] if has_code else []
    return [] if _is_another_copy(store, folder, config) else list(_walk(store, folder))


def _is_imported(store: Store, folder: str) -> bool:
    """By the code in the top folder, or by the config's auto_map."""
    named = re.compile(rb'(from[ \t]+\.|")%b([./]\w|[ \t]+import)' % re.escape(os.fsencode(folder)))
    code = (name for name in store.names() if name.endswith(".py") or name == CONFIG)
    small = (name for name in code if (store.size(name) or 0) <= limits.SMALL_FILE_BYTES)
    return any(named.search(read_whole(store, name)) for name in small if store.size(name))


def _is_another_copy(store: Store, folder: str, config: Config) -> bool:
    """As an earlier checkpoint is, or an output. A draft of the same type has fewer layers."""
    name, keys = f"{folder}/{CONFIG}", ("model_type", "num_hidden_layers")
    try:
        other = Config({CONFIG: parse_object(read_json_bytes(store, name), name)})
        return all(other.value(key) == config.value(key) for key in keys)
    except Refusal:
        return False


def _walk(store: Store, folder: str) -> Iterator[str]:
    yield from store.names(folder)
    for inner in store.folders(folder):
        if not _is_hidden(inner) and inner.count("/") < _DEEPEST:
            yield from _walk(store, inner)


def _problem(store: Store, name: str) -> Problem | None:
    size = store.size(name)
    if not is_inner_path(name):
        cause, remedy = f"{name!a} has no plain name.", "Rename it."
    elif size is None:
        cause = f"{name} is a link to nothing, or is no regular file."
        remedy = "Put the file itself there, or remove it."
    elif size > limits.SMALL_FILE_BYTES and not is_read_by_engines(name):
        cause, remedy = f"{name} has more than {limits.SMALL_FILE_BYTES:,} bytes.", ""
    elif leads_elsewhere(store, name):
        cause = f"{name} is a link to an unrelated file elsewhere, which could be a secret."
        remedy = "If it is part of the model, put a copy of that file in its place."
    else:
        return None
    return Problem("file_not_carried", cause, remedy)
