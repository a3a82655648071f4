"""A Kubernetes manifest's YAML or JSON, as values that print as they were written.

PyYAML and Kubernetes disagree on what a bare `y` or `1e3` is, so each scalar keeps its quotes.
Comments are dropped, and aliases are written out, so that one container can change alone.
"""

import json
from dataclasses import dataclass
from typing import Any

from moeconv.io.jsonfile import is_too_deep
from moeconv.launch.syntax import bad_launch
from moeconv.launch.yaml_text import documents

LONGEST = 250_000  # characters

_TAG = "tag:yaml.org,2002:"


class _Scalar(str):
    tag, style = f"{_TAG}str", ""


@dataclass(frozen=True)
class Data:
    documents: list[Any]
    is_json: bool

    @property
    def words(self) -> list[str] | None:
        """If it is one list of them."""
        first, *more = self.documents or [None]
        is_flat = isinstance(first, list) and not any(isinstance(x, dict | list) for x in first)
        return list(map(str, first)) if is_flat and not more else None

    def text(self) -> str:
        import yaml

        if self.is_json:
            return "\n".join(json.dumps(document, indent=2) for document in self.documents)
        nodes = map(_node, self.documents)
        return str(yaml.serialize_all(nodes, width=2**30, allow_unicode=True)).rstrip("\n")


def parsed(text: str) -> Data:
    import yaml

    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        pass
    else:
        if is_too_deep(found, 50):
            raise bad_launch("--launch nests too deep for a manifest.", "Give a manifest.")
        return Data([found], True)

    class Loader(yaml.SafeLoader):
        pass

    for kind in ("str", "int", "float", "bool", "timestamp", "value"):
        Loader.add_constructor(_TAG + kind, _scalar)
    loaded = documents(text, "--launch", LONGEST, Loader)
    return Data([copied(document) for document in loaded if document is not None], False)


def copied(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """`copies` gains each mapping's copy, by the id of the original."""
    if isinstance(value, list | tuple):
        return [copied(item, copies) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: copied(item, copies) for key, item in value.items()}
    if copies is not None:
        copies[id(value)] = copy
    return copy


def _scalar(loader: Any, node: Any) -> _Scalar:
    scalar = _Scalar(loader.construct_scalar(node))
    scalar.tag, scalar.style = node.tag, node.style or ""
    return scalar


def _node(value: Any, is_key: bool = False) -> Any:
    import yaml

    if isinstance(value, dict):
        pairs = [(_node(key, True), _node(item)) for key, item in value.items()]
        return yaml.MappingNode(f"{_TAG}map", pairs, flow_style=False)
    if isinstance(value, list):
        return yaml.SequenceNode(f"{_TAG}seq", list(map(_node, value)), flow_style=False)
    if isinstance(value, _Scalar):
        return yaml.ScalarNode(value.tag, str(value), style=value.style or None)
    if value is None:
        return yaml.ScalarNode(f"{_TAG}null", "null")
    text = str(value)
    is_plain = is_key or (len(text) > 3 and text.lstrip("-/")[:1].isalpha())
    return yaml.ScalarNode(
        f"{_TAG}str", text, style="|" if "\n" in text else None if is_plain else '"'
    )
