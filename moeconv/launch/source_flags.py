"""The flags, other than the model, that name the source's files or pin their revision."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from moeconv.checkpoint.model import Model
from moeconv.engines.serving import as_argument
from moeconv.launch.command import Launch
from moeconv.launch.syntax import Changes, bad_launch
from moeconv.stores.store import local_file

_WHOLE = "."
_TOKENIZER_FILE = re.compile(r"token|tekken|vocab|piece", re.IGNORECASE)


@dataclass(frozen=True)
class SourceFlags:
    """Each follows the model to the output, or goes on meaning what it meant."""

    launch: Launch
    model: Model
    is_folder: bool = True  # the output. Of any other, a flag can only name the whole

    def changes(self, output: str) -> Changes:
        output = as_argument(output)
        self._require_same_code()
        changes = self._tokenizer(output) | self._config(output)
        for flag in self._paths():
            if self._is_carried(part := self._part(flag)) and (self.is_folder or "model" in flag):
                changes |= self.launch.settings.setting(flag, _joined(output, part))
        return changes

    def notes(self) -> Iterator[str]:
        for flag in (self.launch.syntax.tokenizer, *self._paths()):
            if (part := self._part(flag)) and not self._is_carried(part):
                yield f"--{flag} still names a part of the source, which the output does not have."

    def _paths(self) -> list[str]:
        """Less any that is pinned to another revision than the model."""
        syntax, settings = self.launch.syntax, self.launch.settings
        pins = {flag: pin and settings.written(pin) for flag, pin in syntax.paths.items()}
        return [flag for flag, pin in pins.items() if not pin or self._is_models_revision(pin)]

    def _tokenizer(self, output: str) -> Changes:
        syntax, settings = self.launch.syntax, self.launch.settings
        flag, pin_flag = syntax.tokenizer, syntax.tokenizer_revision
        given, part = settings.written(flag), self._part(flag)
        name = given or settings.written("model")
        pin_name = pin_flag if settings.written(pin_flag) else "revision"
        pin = settings.written(pin_name) if name and not self._is_folder(name) else None
        if not given and (not pin or self._is_models_revision(pin)):
            return {}
        has_one = self._is_read(name) or any(map(_TOKENIZER_FILE.search, self.model.small_files))
        if has_one and self._is_carried(part) and (not pin or self._is_models_revision(pin)):
            return {flag: _joined(output, part)}
        # It stays on the Hub, where a revision means what it did. An engine ignores a folder's.
        changes: Changes = {} if given else {flag: settings.get("model")}
        if pin and pin_name == "revision":
            changes[pin_flag] = settings.get("revision")
        return changes

    def _config(self, output: str) -> Changes:
        flag, config = self.launch.syntax.config_path, self.model.config.name
        if self.launch.settings.written(flag) is None:
            return {}
        if (part := self._part(flag)) not in (_WHOLE, config):
            raise bad_launch(
                f"--{flag} would give the engine another config than the output's.",
                f"Leave it out. If that config is the right one, make it the source's {config}.",
            )
        return {flag: _joined(output, part) if self.is_folder else None}

    def _require_same_code(self) -> None:
        """A folder has one revision of the model's code."""
        syntax, settings = self.launch.syntax, self.launch.settings
        name, pin = settings.written("model"), settings.written(syntax.code_revision or "")
        if not (name and pin) or self._is_folder(name) or self._is_models_revision(pin):
            return
        if any(file.endswith(".py") for file in self.model.small_files):
            raise bad_launch(
                f"--{syntax.code_revision} takes the model's code from another revision than its "
                "weights, and the output has only the source's.",
                "Leave it out. To keep that code, download the model into a folder, put the code "
                "there, and give the folder as SRC.",
            )

    def _is_models_revision(self, pin: str) -> bool:
        return pin in (self.launch.settings.written("revision", "main"), self.model.store.commit)

    def _is_folder(self, name: str) -> bool:
        return name.startswith(("/", ".", "~")) or os.path.isdir(name)

    def _is_read(self, name: str) -> bool:
        """Whether this is the very checkpoint that is converted."""
        return name == self.model.store.id or self._in_folder(name) == _WHOLE

    def _is_carried(self, part: str | None) -> bool:
        files = self.model.small_files if self.is_folder else ()
        return part == _WHOLE or (bool(part) and any(f"{f}/".startswith(f"{part}/") for f in files))

    def _part(self, flag: str) -> str | None:
        """What a flag names of the command's model or of the source, if anything."""
        value, model = map(self.launch.settings.written, (flag, "model"))
        if not (value and isinstance(value, str)):
            return None
        if model:
            path, root = posixpath.normpath(value), posixpath.normpath(model)
            if f"{path}/".startswith(f"{root}/"):
                return path[len(root) + 1 :] or _WHOLE
        return self._in_folder(value)

    def _in_folder(self, value: str) -> str | None:
        store, path = self.model.store, os.path.expanduser(value)
        elsewhere = self.launch.changes_folder and not os.path.isabs(path)
        if not local_file(store, "") or elsewhere or not os.path.exists(path):
            return None
        # A file may be a link, as in the Hub's cache, and is still known by its own place.
        folder, name = (path, "") if os.path.isdir(path) else os.path.split(path)
        part = os.path.relpath(os.path.join(os.path.realpath(folder), name), store.path)
        return None if part.split("/")[0] == ".." else part


def _joined(output: str, part: str | None) -> str:
    return output if part == _WHOLE else f"{output}/{part}"
