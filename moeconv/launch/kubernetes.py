"""The containers of a Kubernetes manifest: what each runs, and the manifest with their edits.

A container is known by its shape and not by its workload's kind, so any operator's will do.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from moeconv.engines.serving import SHARDS_VARIABLE
from moeconv.launch.expansion import joined, known, unknown
from moeconv.launch.host import Host, Printed, Rewrite, script_index
from moeconv.launch.manifest_secrets import REFERENCE, is_secret, without_secrets
from moeconv.launch.manifest_text import Data, copied
from moeconv.launch.programs import SYNTAXES
from moeconv.launch.shell import LONGEST, CommandLine, Edit, Word
from moeconv.launch.syntax import bad_launch

Tree = dict[str, Any]

_ROLES = {"leaderTemplate": "leader", "workerTemplate": "worker"}


@dataclass(frozen=True)
class Container:
    data: Data
    tree: Tree
    owners: Sequence[Tree]  # the mappings that hold it, from its document inwards
    path: Sequence[str]  # their names, and its own
    config_maps: Mapping[str, Tree]

    @property
    def limits(self) -> Tree:
        limits = _at(self.tree, "resources", "limits")
        return limits if isinstance(limits, dict) else {}

    def host(self) -> "Pod | None":
        """None for a container that plainly starts no engine."""
        command, arguments = self.tree.get("command"), self.tree.get("args")
        image = str(self.tree.get("image") or "")
        if not any(name in f"{command} {arguments} {image}" for name in SYNTAXES):
            return None
        self._require_kubernetes()
        words = [str(word) for word in (*(command or [image]), *(arguments or ()))]
        script, environment = script_index(words), self._environment()
        if not command and len(words) == 2 and " " in words[1].strip():
            script = 1  # Dynamo's operator gives it to a shell
        if script is None:
            text = " ".join(_for_shell(word, environment) for word in words)
        elif not any(name in words[script] for name in SYNTAXES):
            return None
        else:
            text = words[script]
            rest = [replace(known(word), fixed=True) for word in words[script + 2 :]]
            environment["@"] = replace(known(""), elements=tuple(rest))
        line, before = CommandLine.of(text), [image, *words[: script or 0]]
        return Pod(line, environment, self._files(), before, True, container=self, script=script)

    def _require_kubernetes(self) -> None:
        lists = all(isinstance(self.tree.get(key), list | None) for key in ("command", "args"))
        other = {"entrypoint", "environment"} & self.tree.keys()  # Compose
        generated = self.tree.get("modelCommand") not in (None, "custom", "imageDefault")
        if other or generated or not lists:
            raise bad_launch(
                "--launch has a container that is not written as Kubernetes takes it, with lists "
                "for `command` and `args`.",
                "Give the engine's command, or the manifest that `helm template` prints.",
            )

    def _environment(self) -> dict[str, Word]:
        found = {}
        for owner in self.owners:  # LeaderWorkerSet's controller sets this one
            if "workerTemplate" in owner:
                found["LWS_GROUP_SIZE"] = known(str(owner.get("size") or 1))
        for source in _mappings(self.tree.get("envFrom")):
            prefix, data = source.get("prefix") or "", self._data(source.get("configMapRef"))
            found |= {f"{prefix}{name}": known(str(value)) for name, value in data.items()}
        lists = (tree.get(key) for tree in (*self.owners, self.tree) for key in ("envs", "env"))
        for entry in chain.from_iterable(map(_mappings, lists)):
            name, value = str(entry.get("name")), entry.get("value") or ""
            if entry.get("valueFrom"):
                source = _at(entry, "valueFrom", "configMapKeyRef")
                value = self._data(source).get(str(_at(source, "key")))
            found[name] = _value(name, value, found)
        # No message can then repeat a secret.
        return {n: unknown(f"${n}") if is_secret(n, v.text) else v for n, v in found.items()}

    def _files(self) -> dict[str, str]:
        """The keys of the ConfigMaps that it mounts, by their paths there."""
        volumes = {str(v.get("name")): v for o in self.owners for v in _mappings(o.get("volumes"))}
        files = {}
        for mount in _mappings(self.tree.get("volumeMounts")):
            source = _at(volumes, str(mount.get("name")), "configMap")
            data, items = self._data(source), _mappings(_at(source, "items"))
            keys = {str(item.get("path")): str(item.get("key")) for item in items}
            for name, key in (keys or {str(key): key for key in data}).items():
                inside = posixpath.relpath(f"/{name}", f"/{mount.get('subPath') or ''}")
                if key in data and not inside.startswith(".."):
                    path = posixpath.normpath(f"{mount.get('mountPath')}/{inside}")
                    files[path] = str(data[key])
        folder = f"{self.tree.get('workingDir') or ''}".rstrip("/") + "/"
        return files | {path.removeprefix(folder): text for path, text in files.items()}

    def _data(self, reference: Any) -> Tree:
        return self.config_maps.get(str(_at(reference, "name")), {})


@dataclass(frozen=True, eq=False, kw_only=True)
class Pod(Host):
    container: Container
    script: int | None  # the index of the word that is its command's text, if a shell runs one

    def printed(self, rewrites: Sequence[Rewrite]) -> Printed:
        data, copies = self.container.data, dict[int, Tree]()
        documents = copied(data.documents, copies)
        for pod in dict.fromkeys(each.host for each in rewrites):
            assert isinstance(pod, Pod)
            own, tree = [r for r in rewrites if r.host is pod], copies[id(pod.container.tree)]
            pod._edit(tree, [edit for each in own for edit in each.edits])
            if (shards := own[0].shards) is not None:
                pod._set_variable(tree, shards)
        workers = [copies[id(each.tree)] for each in containers_in(data)]
        kept, notes = without_secrets(documents, workers)
        return Data(kept, data.is_json).text(), notes

    def _edit(self, tree: Tree, edits: Sequence[Edit]) -> None:
        if not any(edit.words or edit.verbatim or edit.start < edit.stop for edit in edits):
            return
        first = len(tree.get("command") or [""])  # or the image stands for it
        places = [("command", n) for n in range(first)]
        places += [("args", n) for n in range(len(tree.get("args") or ()))]
        if self.script is not None:
            key, index = places[self.script]
            tree[key][index] = self.command.edited(edits)
            return
        (statement,) = self.command.statements
        words = list(zip(statement.words, places, strict=True))
        border = words[first - 1][0].stop if tree.get("command") else 0
        pieces = [(edit.start, 0, _words(edit)) for edit in edits]
        pieces += [
            (word.start, 1, [tree[key][index]])
            for word, (key, index) in words
            if tree.get(key) and not any(edit.start <= word.start < edit.stop for edit in edits)
        ]
        pieces.sort(key=lambda piece: piece[:2])
        for key, is_early in (("command", True), ("args", False)):
            new = [w for start, _, part in pieces if (start < border) == is_early for w in part]
            if new:
                tree[key] = new

    def _set_variable(self, tree: Tree, shards: str) -> None:
        entries = _mappings(tree.get("env"))
        own = [n for n, entry in enumerate(entries) if entry.get("name") == SHARDS_VARIABLE]
        others = [entry for n, entry in enumerate(entries) if n not in own]
        if shards or (SHARDS_VARIABLE in self.environment and not own):  # or else it is inherited
            entry = {"name": SHARDS_VARIABLE, "value": _escaped(shards)}
            others.insert(min(own, default=len(others)), entry)
        if others or entries:
            tree["env"] = others


def containers_in(data: Data) -> Iterator[Container]:
    documents = [
        each
        for document in data.documents
        for each in (_mappings(_at(document, "items")) or [document])
    ]
    config_maps = {
        str(_at(each, "metadata", "name")): each["data"]
        for each in documents
        if _at(each, "kind") == "ConfigMap" and isinstance(each.get("data"), dict)
    }

    def walk(value: Any, owners: list[Tree], path: list[str]) -> Iterator[Container]:
        if isinstance(value, list):
            for item in value:
                yield from walk(item, owners, path)
        elif isinstance(value, dict) and value.get("kind") not in ("ConfigMap", "Secret"):
            name = (None if owners else _at(value, "metadata", "name")) or value.get("name")
            path = [*path, name] if isinstance(name, str) else path
            if {"command", "args", "image"} & value.keys() and not _holds_containers(value):
                yield Container(data, value, owners, path, config_maps)
                return
            is_named = bool(owners) and owners[-1].get("services") is value  # as in Dynamo's graph
            for key, item in value.items():
                role = [str(key)] if is_named else [*filter(None, [_ROLES.get(key)])]
                yield from walk(item, [*owners, value], [*path, *role])

    return walk(documents, [], [])


def _holds_containers(tree: Tree) -> bool:
    return "containers" in tree or isinstance(tree.get("image"), dict)


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _mappings(value: Any) -> list[Tree]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _value(name: str, value: Any, earlier: Mapping[str, Word]) -> Word:
    """A variable may refer to those before it."""
    if value is None:
        return unknown(f"${name}", [name])
    parts = [
        earlier.get(text) or unknown(f"${text}", [text]) if index % 2 else known(text)
        for index, text in enumerate(REFERENCE.split(str(value)))
    ]
    is_short = sum(len(part.text) for part in parts) <= LONGEST
    return joined(parts) if is_short else unknown(f"${name}")


def _for_shell(word: str, environment: Mapping[str, Word]) -> str:
    """Kubernetes fills in $(NAME). A ${NAME} is left for a tool such as envsubst."""
    parts = []
    for part in filter(None, re.split(r"(\$\$|\$\(\w+\)|\$\{\w+\})", word)):
        is_blank = re.fullmatch(r"\$\{\w+\}", part) and part[2:-1] not in environment
        is_variable = is_blank or REFERENCE.fullmatch(part)
        parts.append(f'"{part}"' if is_variable else shlex.quote("$" if part == "$$" else part))
    return "".join(parts) or "''"


def _words(edit: Edit) -> list[str]:
    words = edit.words if edit.verbatim is None else shlex.split(edit.verbatim)
    return list(map(_escaped, words))


def _escaped(text: str) -> str:
    return re.sub(r"\$(?=[($])", "$$", text)
