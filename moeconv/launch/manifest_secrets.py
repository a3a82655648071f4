"""A Kubernetes manifest without its secrets.

A container takes each from a Secret, and does not start if that lacks it. Any other document that
holds one is left out: applied with a blank in its place, it would overwrite the real one.
"""

import re
import shlex
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from moeconv.launch import credentials
from moeconv.launch.host import script_index

REFERENCE = re.compile(r"\$\((\w+)\)")

_SECRET = "moeconv-secrets"
_BLANK = "REDACTED"
_PLACEHOLDER = re.compile(r"\$[({]?\w+[)}]?")
_FREE_KEYS = ("data", "stringData", "annotations")  # mappings whose keys are their user's own
# Elsewhere, a `key` or a `secret` is the name of one. These fields hold the thing itself.
_FIELD = re.compile(
    r"[A-Z][A-Z\d_]+|(?i:.*(password|passphrase|token|(api|access|private).?key|client.?secret))"
)
# Annotations that say where a secret is, or whether it has changed.
_POINTER = re.compile(
    r"^vault\.hashicorp\.com/|checksum|\b(hash|sha\d*)\b|\b(tls|ssl|auth|pull|ca)-secrets?$"
    r"|secret-?ref"
)
_TEMPLATE = re.compile(r"\{\{[^{}]*\}\}")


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
        notes.append(
            f"Before you apply it, put your own value back wherever the manifest says {_BLANK}. A "
            "probe or a hook that is left so may fail, and keep its pod unready or restart it."
        )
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
    # In `--api-key $(K)`, the secret is K's value, or that of the variable which K copies.
    for entry in _trees(tree.get("env")):
        if REFERENCE.fullmatch(value := str(entry.get("value"))):
            line = f"{_as_word(str(entry.get('name')))}={_as_word(value)};{line}"
    keys = list(_variables(tree, credentials.secret_variables(line), names))
    if script is not None:
        words, index = places[script]
        values = [secret.value for secret in credentials.find_secrets(texts[script])]
        if values:
            words[index], variables = credentials.without_secrets(texts[script])
            added |= {name: _key(name, repr((name, values)), names) for name in variables}
    for number, secret in _in_words(texts, script):
        words, index = places[number]
        key = _key(secret.name, secret.value, names)
        words[index], added[key] = _replaced(str(words[index]), secret, f"$({key})"), key
    if added:
        entries = tree["env"] if isinstance(tree.get("env"), list) else []
        others = [e for e in entries if not (isinstance(e, dict) and str(e.get("name")) in added)]
        tree["env"] = others + [{"name": n, "valueFrom": _source(key)} for n, key in added.items()]
    return [*keys, *added.values()]


def _in_words(
    texts: Sequence[str], script: int | None, is_engine: bool = True
) -> Iterator[tuple[int, credentials.Secret]]:
    """Each with its word's index. Only an engine's --api-key takes several values."""
    plain = ["x" if n == script else _as_word(text) for n, text in enumerate(texts)]
    line = " ".join(plain)
    for secret in credentials.find_secrets(line, (-1, 0 if is_engine else len(line))):
        yield _word_at(plain, secret.first.start), secret


def _replaced(text: str, secret: credentials.Secret, new: str) -> str:
    if secret.value in text:
        return text.replace(secret.value, new)
    return f"{text.partition('=')[0]}={new}" if re.match(r"[\w-]+=", text) else new


def _variables(tree: dict[str, Any], passed: set[str], names: dict[str, str]) -> Iterator[str]:
    for entries in (tree[key] for key in ("env", "envs") if isinstance(tree.get(key), list)):
        for entry in (each for each in entries if isinstance(each, dict) and each.get("value")):
            name, value = str(entry.get("name")), str(entry["value"])
            if is_secret(name, value) or (name in passed and is_secret("TOKEN", value)):
                del entry["value"]
                entry["valueFrom"] = _source(key := _key(name, value, names))
                yield key


def _blank(value: Any, own: set[int], parent: object = None) -> bool:
    """Whether any other text in it held a secret."""
    done = _blank_words(value) if isinstance(value, list) else set()
    found = bool(done)
    for key, item in _items(value):
        if key in done or (id(value) in own and key in ("command", "args")):
            continue
        if not isinstance(item, str):
            found |= _blank(item, own, key)
            continue
        name = str(key) if parent in _FREE_KEYS or _FIELD.fullmatch(str(key)) else "x"
        if key == "value":
            name = str(value.get("name"))
        elif parent == "annotations" and _POINTER.search(name):
            name, item = "x", _TEMPLATE.sub("$(X)", item)
        if is_secret(name, item) or _holds_one(item):
            value[key], found = _BLANK, True
    return found


def _blank_words(words: list[Any]) -> set[int]:
    """Of a command such as a probe's, where Kubernetes fills in no Secret. Gives their indices."""
    texts = ["x" if isinstance(word, dict | list) else str(word) for word in words]
    script, done = script_index(texts), set()
    for index, secret in _in_words(texts, script, is_engine=False):
        words[index] = _replaced(str(words[index]), secret, _BLANK)
        done.add(index)
    if script is not None:
        text = texts[script]
        for secret in reversed(credentials.find_secrets(text, (-1, len(text)))):
            first, last = secret.first, secret.last
            text = f"{text[: first.start]}{first.before}{_BLANK}{last.after}{text[last.stop :]}"
            words[script] = text
            done.add(script)
    return done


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
    return next(key for key in credentials.numbered(name) if names.setdefault(key, value) == value)


def _source(key: str) -> dict[str, Any]:
    return {"secretKeyRef": {"name": _SECRET, "key": key}}
