"""The files beside a checkpoint's weights: which are kept, and which an engine reads."""

import fnmatch
import os
import re
from contextlib import suppress
from pathlib import Path

from moeconv.checkpoint.weights import Weights, holds_weights
from moeconv.errors import Refusal
from moeconv.io import limits
from moeconv.io.store import Folder, Store, is_inner_path, leads_elsewhere

TEMPLATES = "additional_chat_templates"  # the one subfolder that transformers reads

_LOG = re.compile(r".*\.(log|out|err)(\.[0-9]+)?", re.IGNORECASE)

# What transformers, vLLM and SGLang look for in a model's folder.
_READ_BY_ENGINES = """
    config.json hf_quant_config.json quant_config.json quantize_config.json params.json
    generation_config.json adapter_config.json modules.json sentence_*_config.json
    *processor_config.json chat_template.json chat_template.jinja
    tokenizer.json tokenizer_config.json tokenizer.model tokenizer.model.v* tekken.json
    added_tokens.json special_tokens_map.json vocab.json vocab.txt merges.txt
    *.tiktoken tiktoken.model spiece.model sentencepiece*.model
    configuration_*.py modeling_*.py tokenization_*.py *processing_*.py
""".split()  # noqa: SIM905 (a list of so many would fill a screen)


def is_read_by_engines(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in _READ_BY_ENGINES)


def is_log(path: Path) -> bool:
    """Whether a file is named like a log, or takes this process's own output."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return True
    return bool(_LOG.fullmatch(path.name))


def find_small_files(store: Store, weights: Weights) -> tuple[list[str], list[str]]:
    """Those to keep, and warnings about the others. Hidden files and logs are passed over."""
    names = [
        name
        for name in store.names()
        if not (name[0] == "." or holds_weights(name) or name in weights.headers)
        and not (is_log(store.path / name) if isinstance(store, Folder) else _LOG.fullmatch(name))
    ]
    if len(names) > limits.SMALL_FILES:
        raise Refusal(
            f"{store.label} has {len(names):,} files beside its weights; the limit is "
            f"{limits.SMALL_FILES:,}.",
            "Move out those that are no part of the model.",
            code="over_limit",
        )
    kept, warnings = [], []
    if store.has_folder(TEMPLATES):
        warnings.append(f"Left out {TEMPLATES}/: an engine will have only the default template.")
    for name in names:
        size = store.size(name)
        if size is None or not is_inner_path(name):
            warnings.append(f"Left out {name!a}: it is not a regular file with a plain name.")
        elif size > limits.SMALL_FILE_BYTES:
            warnings.append(f"Left out {name}: it has more than {limits.SMALL_FILE_BYTES:,} bytes.")
        elif leads_elsewhere(store, name):
            warnings.append(f"Left out {name}: it is a link to an unrelated file elsewhere.")
        else:
            kept.append(name)
    return kept, warnings
