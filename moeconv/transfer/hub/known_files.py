"""Which of a source's files belong to the model. Any other may be a secret that lay beside it."""

import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from moeconv.checkpoint.files.small_files import is_read_by_engines
from moeconv.errors import Refusal, abbreviate
from moeconv.errors.problems import Problem
from moeconv.shards.manifest import ORIGIN_FILES, Source
from moeconv.stores.digests import hub_digests
from moeconv.stores.hub.snapshot import Snapshot

Read = Callable[[str], bytes]  # a file, by its name in the output

_TEXT = r"(\.(md|txt|rst|html))?"
# Each is matched against a whole name, in lower case and without its folder.
_KINDS = {
    "weights": r".*\.(safetensors|index\.json)|pytorch_model[\w-]*\.bin|mask_embedding\.pt",
    "template": r".*\.jinja2?|(.*[_-])?(chat_template|system_prompt)[\w-]*\.(json|txt)",
    "tokenizer": r"tokenizer[\w.-]*\.model|(sentencepiece|spm)[\w.]*\.model|vocab\.bpe",
    "config": (
        r"(configuration|decision|dtypes|feature_extractor|modelcard|model_index"
        r"|config_sentence_transformers|(audio|audio_tokenizer|dspark|vision)_config)\.json"
    ),
    "recipe": (
        r"(.*[_-])?recipe\.(ya?ml|json)|quant_log\.csv|quant_summary\.txt"
        r"|(quant_cfg|quantization_config|angelslim_config)\.json"
    ),
    "licence": (
        r"(?!.*(key|secret|token))([^.]*[ _-])?"
        r"(licen[cs]es?|notices?|copying|copyright|patents|eula|us(e|age)[ _-]policy|terms.of.use)"
        rf"([ _-]([^.]|\.[0-9])*|\.(apache|mit|bsd|model|code|deepseek))?{_TEXT}"
        rf"|[^.]*(许可|协议)[^.]*{_TEXT}"
    ),
    "card": (
        rf"(readme|model[_-]?card)([._-][\w-]*\.md|{_TEXT})|citation\.(cff|bib)"
        r"|(bias|explainability|privacy|safety([ _&-]+(and[ _-])?security)?|overview|changelog"
        r"|security|contributing|code_of_conduct|[\w-]*(guide|guidance)(_\w\w)?)\.md"
    ),
    "figure": r".*\.(png|jpe?g|gif|svg|webp|pdf)",
    "code": (
        r"(__init__|(modeling|modular|configuration|tokenization|encoding)(_\w+)?"
        r"|\w*(parser|processor|processing)\w*)\.py"
    ),
}
_KNOWN = re.compile("|".join(f"(?:{pattern})" for pattern in _KINDS.values()))
_PART = re.compile(rf"{_KINDS['weights']}|tokenizer.*|modeling_\w+\.py")
# A module, as a config's auto_map names it and as the model's code imports it.
_MODULE = re.compile(rb'["-](\w+)\.[A-Z]\w*"|^[ \t]*from[ \t]+\.(\w+)', re.MULTILINE)
_FROM_PACKAGE = re.compile(rb"^[ \t]*from[ \t]+\.[ \t]+import[ \t]+(\([^()]*\)|.*)", re.MULTILINE)


def unknown_files(names: Iterable[str], read: Read, source: Source) -> list[str]:
    """Of an output's files, those that are of no known kind, and that nobody has published."""
    names = set(names)
    unknown = {name for name in names if not _is_known(name.removeprefix(f"{ORIGIN_FILES}/"))}
    unknown |= _stray_configs(names)
    unknown -= _own_code(names - unknown, unknown, read)
    return sorted(unknown - _published(unknown, read, source))


def unknown_file_problems(names: list[str]) -> list[Problem]:
    cause = (
        f"The source had files of no kind that a model is known to have: {abbreviate(names, 20)}. "
        "They may be private, and a push would upload them."
    )
    remedy = (
        "Move them out of the source, and run the same `moeconv shard` command again: it drops "
        "them from an output that is already converted."
    )
    return [Problem("unknown_file", cause, remedy)] if names else []


def _is_known(path: str) -> bool:
    name = PurePosixPath(path).name.lower()
    # By the name alone: a script or a pickle in a subfolder may be anyone's.
    return is_read_by_engines(name) or bool(_KNOWN.fullmatch(name))


def _stray_configs(names: set[str]) -> set[str]:
    """Many tools keep their keys in a config.json. A model's has weights or a tokenizer by it."""
    parts = [PurePosixPath(name) for name in names if _PART.fullmatch(PurePosixPath(name).name)]
    models = {".", ORIGIN_FILES, *(str(folder) for part in parts for folder in part.parents)}
    configs = (name for name in names if name.endswith("/config.json"))
    return {name for name in configs if name.rpartition("/")[0] not in models}


def _own_code(known: set[str], unknown: set[str], read: Read) -> set[str]:
    """The modules that a config names or that known code imports, and those that they import."""
    scripts = {name for name in unknown if name.endswith(".py")}
    pending = [name for name in known if name.endswith(("config.json", ".py"))]
    found: set[str] = set()
    while pending and scripts - found:
        text = read(pending.pop())
        modules = {word for groups in _MODULE.findall(text) for word in groups}
        modules.update(re.findall(rb"\w+", b" ".join(_FROM_PACKAGE.findall(text))))
        named = {name for name in scripts - found if PurePosixPath(name).stem.encode() in modules}
        found |= named
        pending += named
    return found


def _published(names: set[str], read: Read, source: Source) -> set[str]:
    """Those that the source's own repository shows to everyone, with the same bytes."""
    if not (names and source.id and source.commit):
        return set()
    try:
        snapshot = Snapshot.open(source.id, source.commit)
    except Refusal:  # it is gone, or not for this token
        return set()

    def is_there(name: str) -> bool:
        file, data = snapshot.files.get(name.removeprefix(f"{ORIGIN_FILES}/")), read(name)
        return file is not None and not file.differs(len(data), hub_digests([data], len(data)))

    return set() if snapshot.private else set(filter(is_there, names))
