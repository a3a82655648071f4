"""Changes to an input that keep its structure, beside libFuzzer's own."""

import contextlib
import json
import random
import re

import atheris

from moeconv.formats.dtypes import BITS

NUMBERS = [-1, 0, 1, 2, 3, 16, 128, 1024, 2**31, 2**48, 2**63, 2**64, 10**400, 0.5, 1.0, 1e308]
WORDS = ["", ".", "..", "../x", "/x", "a//b", "./", "\0", "\x1b", "\ud800", "é", "0-9", "x" * 1100]
ODD = [*NUMBERS, *WORDS, *BITS, None, True, float("nan"), [], {}, [0, 0], [1] * 9, "__metadata__"]
# Of a shell and of YAML.
MARKS = [
    *"'\"\\`$#;&|<>(){}[]=:,.-*!?%@~\n\t ",
    "\\\n",
    "$X",
    "${X}",
    "$(x)",
    "--",
    ": ",
    "- ",
    "---",
]
MARKS += ["&a ", "*a", "<<: ", "!!int ", "!!set ", "!!binary ", "null", "true", "2025-06-31", "1:1"]


def places(node):
    """Each container and key of a JSON document."""
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def mutate_json(data, max_size, seed):
    """Half the time, change one member of the document, so that the result is still JSON."""
    chance = random.Random(seed)
    if chance.random() < 0.5:
        with contextlib.suppress(ValueError, IndexError, RecursionError):
            document = json.loads(data)
            found = list(places(document))
            (node, key), (other, its_key) = chance.choice(found), chance.choice(found)
            value = json.loads(json.dumps(chance.choice([chance.choice(ODD), other[its_key]])))
            move = chance.randrange(5)
            if move == 0:
                del node[key]
            elif move == 1 and isinstance(node, dict):
                node[chance.choice([str(value), f"{value}{key}"])] = node.pop(key)
            elif move == 2 and type(node[key]) is type(value) in (str, int):
                node[key] = value + node[key]
            else:
                node[key] = value
            return json.dumps(document).encode()[:max_size]
    return atheris.Mutate(data, max_size)


def mutate_words(data, max_size, seed):
    """Most of the time, move a word, or put a number or a mark of the syntax in."""
    chance = random.Random(seed)
    if chance.random() < 0.3:
        return atheris.Mutate(data, max_size)
    words = re.split(rb"(\s+)", data)
    at, other = chance.randrange(len(words)), chance.choice(words)
    new = chance.choice([chance.choice(MARKS), str(chance.choice(NUMBERS))]).encode()
    words[at] = chance.choice([b"", new, other, new + words[at], words[at] + b" " + other])
    return b"".join(words)[:max_size]
