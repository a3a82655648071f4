"""The variables that get past the launchers in a command, such as `sudo` and `docker run`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moeconv.launch.script import ASSIGNMENT


@dataclass(frozen=True)
class Launcher:
    inherits: bool = False  # whether its program has its own environment, by default
    reversing: tuple[str, ...] = ()  # the switches that turn that round
    giving: tuple[str, ...] = ()  # the flags that take NAME=VALUE, or a NAME to pass on
    removing: tuple[str, ...] = ()
    lists: bool = False  # whether those take several, with commas between
    prefix: str = ""  # of its own variables that it passes on without it


SHELLS = ("sh", "bash", "dash", "zsh")
CONTAINERS = {
    **dict.fromkeys(("docker", "podman", "nerdctl"), Launcher(giving=("-e", "--env"))),
    **{
        name: Launcher(
            inherits=True,
            reversing=("-e", "--cleanenv", "-C", "--containall"),
            giving=("--env",),
            lists=True,
            prefix=f"{name.upper()}ENV_",
        )
        for name in ("apptainer", "singularity")
    },
}
LAUNCHERS = {
    **CONTAINERS,
    **dict.fromkeys(SHELLS, Launcher(inherits=True)),
    **dict.fromkeys(("doas", "runuser", "ssh", "ray"), Launcher()),
    **dict.fromkeys(("kubectl", "oc", "enroot"), Launcher(giving=("-e", "--env"))),
    **dict.fromkeys(("mpirun", "mpiexec"), Launcher(giving=("-x",))),  # as on other nodes
    "systemd-run": Launcher(giving=("-E", "--setenv")),
    "sudo": Launcher(False, ("-E", "--preserve-env"), ("--preserve-env",), lists=True),
    "srun": Launcher(inherits=True, giving=("--export",), lists=True),
    "env": Launcher(True, ("-", "-i", "--ignore-environment"), removing=("-u", "--unset")),
}
_IN_CONTAINER = ("env", "sudo", "sh", "bash")  # any other may be a flag's value: `--name ray`


def passed_on(words: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """The environment of the program that these words lead up to."""
    parts: list[tuple[str, list[str]]] = [("bash", [])]
    for word in words:
        name = "" if re.search("[=:]", word) else word.rpartition("/")[2]
        if name in (_IN_CONTAINER if parts[-1][0] in CONTAINERS else LAUNCHERS):
            parts.append((name, []))
        else:
            parts[-1][1].append(word)
    found = dict(environment)
    for name, arguments in parts:
        found = _past(name, arguments, found)
    return found


def _past(name: str, words: Sequence[str], own: Mapping[str, str]) -> dict[str, str]:
    launcher = LAUNCHERS[name]
    given = _values([word for word in words if word not in launcher.reversing], launcher.giving)
    given = [part for each in given for part in each.split(",")] if launcher.lists else given
    inherits = launcher.inherits != any(word in launcher.reversing for word in words)
    if name == "srun" and given:
        inherits = "ALL" in given
    found = dict(own) if inherits else {}
    for removed in _values(words, launcher.removing):
        found.pop(removed, None)
    if prefix := launcher.prefix:
        found |= {key.removeprefix(prefix): own[key] for key in own if key.startswith(prefix)}
    for each in given if name in CONTAINERS else (*words, *given):
        if assigned := ASSIGNMENT.fullmatch(each):
            found[assigned[1]] = assigned[3]
    return {key: own[key] for key in given if key in own} | found


def _values(words: Sequence[str], flags: Sequence[str]) -> list[str]:
    """As in `-e A`, `-eA` and `--env=A`."""
    starts = [f"{flag}=" for flag in flags] + [flag for flag in flags if len(flag) == 2]
    values = []
    for previous, word in zip(["", *words], words, strict=False):
        if previous in flags:
            values.append(word)
        elif start := next(filter(word.startswith, starts), None):
            values.append(word.removeprefix(start))
    return list(filter(None, values))
