"""A Kubernetes manifest without its secrets.

A container takes each from a Secret, and does not start if that lacks it. Any other document that
holds one is left out: applied with a blank in its place, it would overwrite the real one.
"""

import re
import shlex
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, count
from typing import Any

from moeconv.launch import credentials
from moeconv.launch.host import script_index

REFERENCE = re.compile(r"\$\((\w+)\)")

_SECRET = "moeconv-secrets"
_BLANK = "REDACTED"
_PLACEHOLDER = re.compile(r"\$[({]?\w+[)}]?")
_FREE_KEYS = ("data", "stringData", "annotations")  # mappings whose keys are their user's own


def is_secret(name: str, value: str) -> bool:
    if _PLACEHOLDER.fullmatch(value):
        return False
    return bool(credentials.find_secrets(f"{name}={_as_word(value)}"))


def without_secrets(
    documents: list[Any], containers: Sequence[dict[str, Any]]
) -> tuple[list[Any], list[str]]:
    """Both are changed in place. Gives the documents to print, and notes."""
    names: dict[str, str] = {}  # what each key of the Secret stands for
    keys = [key for container in containers for key in _container(container, names)]
    taken = {  # the keys of ConfigMaps that are given to a secret's variable
        str(source.get("key"))
        for entry in _trees(documents)
        if "valueFrom" in entry and is_secret(str(entry.get("name")), "value")
        for tree in _trees(entry)
        for source in _trees(tree.get("configMapKeyRef"))
    }
    own, left_out, blanked = {id(container) for container in containers}, [], False

    def kept(among: list[Any]) -> Iterator[Any]:
        nonlocal blanked
        for document in among:
            if isinstance(document, dict) and isinstance(document.get("items"), list):
                document["items"] = list(kept(document["items"]))
                yield document
                continue
            trees = list(_trees(document))
            keys.extend(key for tree in trees for key in _variables(tree, set(), names))
            found = _blank(document, own)
            if any(id(tree) in own for tree in trees):
                blanked |= found
            elif found or any(_stores_one(tree, taken) for tree in trees[:1]):
                left_out.append(str(trees[0].get("kind"))[:40] if trees else "document")
                continue
            yield document

    documents, notes = list(kept(documents)), []
    if keys:
        notes.append(
            "The manifest's secrets are not repeated. Before you apply it, make a Secret named "
            f"{_SECRET}, with {', '.join(dict.fromkeys(keys))}."
        )
    if left_out:
        kinds = " and ".join(dict.fromkeys(left_out))
        notes.append(f"Each {kinds} that holds a secret is left out. Keep yours as it is.")
    if blanked:
        notes.append(f"Put your own secret where the manifest says {_BLANK}.")
    return documents, notes


def _stores_one(document: dict[str, Any], keys: set[str]) -> bool:
    return document.get("kind") == "Secret" or any(
        key in keys for key, _ in _items(document.get("data"))
    )


def _container(tree: dict[str, Any], names: dict[str, str]) -> list[str]:
    lists = [tree[key] for key in ("command", "args") if isinstance(tree.get(key), list)]
    places = [(words, index) for words in lists for index in range(len(words))]
    texts = [str(words[index]) for words, index in places]
    script, added = script_index(texts), dict[str, str]()
    if len(texts) == 1 and " " in texts[0].strip():
        script = 0
    written = [
        REFERENCE.sub(r"${\1}", t) if n == script else _as_word(t) for n, t in enumerate(texts)
    ]
    line = " ".join(f";{word}\n" if n == script else word for n, word in enumerate(written))
    # In `--api-key $(K)`, the secret is K's value.
    used = dict.fromkeys(re.findall(r"\$\{?(\w+)", line))
    probe = "".join(f"{name}=secret;" for name in used)
    passed = {s.name for s in credentials.find_secrets(probe + line) if s.last.stop <= len(probe)}
    keys = list(_variables(tree, passed, names))
    if script is not None:
        words, index = places[script]
        values = [secret.value for secret in credentials.find_secrets(texts[script])]
        if values:
            words[index], variables = credentials.without_secrets(texts[script])
            added |= {name: _key(name, repr((name, values)), names) for name in variables}
    plain = ["x" if n == script else word for n, word in enumerate(written)]
    for secret in credentials.find_secrets(" ".join(plain)):
        words, index = places[_word_at(plain, secret.first.start)]
        key, text = _key(secret.name, secret.value, names), str(words[index])
        flag = "".join(text.partition("=")[:2]) if re.match(r"[\w-]+=", text) else ""
        words[index] = (
            text.replace(secret.value, f"$({key})") if secret.value in text else f"{flag}$({key})"
        )
        added[key] = key
    if added:
        entries = tree["env"] if isinstance(tree.get("env"), list) else []
        others = [e for e in entries if not (isinstance(e, dict) and str(e.get("name")) in added)]
        tree["env"] = others + [{"name": n, "valueFrom": _source(key)} for n, key in added.items()]
    return [*keys, *added.values()]


def _variables(tree: dict[str, Any], passed: set[str], names: dict[str, str]) -> Iterator[str]:
    for entries in (tree[key] for key in ("env", "envs") if isinstance(tree.get(key), list)):
        for entry in (each for each in entries if isinstance(each, dict) and each.get("value")):
            name, value = str(entry.get("name")), str(entry["value"])
            if is_secret(name, value) or (name in passed and is_secret("TOKEN", value)):
                del entry["value"]
                entry["valueFrom"] = _source(key := _key(name, value, names))
                yield key


def _blank(value: Any, own: set[int], free: bool = False) -> bool:
    """Whether any other text in it held a secret."""
    found = False
    for key, item in _items(value):
        if id(value) in own and key in ("command", "args"):
            continue
        name = str(value.get("name")) if key == "value" else str(key) if free else "x"
        if isinstance(item, str) and (is_secret(name, item) or _holds_one(item)):
            value[key], found = _BLANK, True
        else:
            found |= _blank(item, own, key in _FREE_KEYS)
    return found


def _holds_one(text: str) -> bool:
    """As a script, a config file or a copy of a manifest may."""
    entries = re.findall(r'"name":\s*"([^"]*)",\s*"value":\s*"([^"]*)"', text)
    script = REFERENCE.sub(r"${\1}", text)
    return any(is_secret(*entry) for entry in entries) or bool(credentials.find_secrets(script))


def _trees(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for _, item in _items(value):
        yield from _trees(item)


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def _as_word(text: str) -> str:
    parts = enumerate(REFERENCE.split(text))
    return "".join(f"${{{t}}}" if n % 2 else shlex.quote(t) for n, t in parts if t) or "''"


def _word_at(words: Sequence[str], position: int) -> int:
    return bisect_right(list(accumulate(len(word) + 1 for word in words)), position)


def _key(name: str, value: str, names: dict[str, str]) -> str:
    """Two secrets of one name get two keys."""
    keys = chain([name], (f"{name}_{number}" for number in count(2)))
    return next(key for key in keys if names.setdefault(key, value) == value)


def _source(key: str) -> dict[str, Any]:
    return {"secretKeyRef": {"name": _SECRET, "key": key}}
