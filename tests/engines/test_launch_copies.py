"""`push` and `pull` print the user's own command, for the new location."""

import shlex

import pytest

import moeconv
from moeconv import Refusal
from tests.engines.harness.models import Recipe
from tests.hub.faults import REPO

WHOLE = Recipe("nvfp4", intermediate=256, quantized=())
UNEQUAL = Recipe("nvfp4", intermediate=256, up_to_gate=1 / 1.5, quantized=())  # stock is wrong
COMMAND = "vllm serve m -tp 2 --trust-remote-code"


@pytest.mark.parametrize("recipe", [WHOLE, UNEQUAL], ids=["variable", "standalone"])
@pytest.mark.parametrize("backend", ["trtllm", "portable"])
def test_a_copy_gets_the_command_that_shard_gave(model, tmp_path, recipe, backend):
    options = {"gpu": "B200", "backend": backend, "allow_lossy": True, "verify": False}
    made = moeconv.shard(model(recipe).folder, tmp_path / "a", launch=COMMAND, **options)
    assert made.serve_command.startswith("MOECONV_SHARDS=") == (recipe is WHOLE)
    pushed = moeconv.push(made.path, tmp_path / "b", launch=COMMAND).to_json()
    pulled = moeconv.pull(tmp_path / "b", tmp_path / "c", ranks=1, launch=COMMAND).to_json()
    for copy, name in ((pushed, "b"), (pulled, "c")):
        for key in ("serve_command", "standalone_command"):
            assert copy[key] == getattr(made, key).replace(str(made.path), str(tmp_path / name))


def test_the_hubs_command_names_the_commit_once_it_has_every_rank(hub, model, tmp_path):
    source, pushed = model(WHOLE).folder, []
    for rank in (0, 1):
        share = moeconv.shard(source, tmp_path / str(rank), tp=2, ranks=rank, verify=False).path
        pushed.append(moeconv.push(share, REPO, launch=COMMAND))
    partial, whole = pushed
    assert partial.serve_command is None
    assert whole.serve_command == f"MOECONV_SHARDS={REPO}@{whole.commit} {COMMAND}"
    words = shlex.split(whole.standalone_command)
    assert words[2] == REPO
    assert words[words.index("--revision") + 1] == whole.commit and "--trust-remote-code" in words


@pytest.mark.parametrize("verb", [moeconv.push, moeconv.pull])
def test_a_command_of_other_sizes_is_refused_before_the_copy(model, tmp_path, verb):
    made = moeconv.shard(model(WHOLE).folder, tmp_path / "a", tp=1, verify=False)
    with pytest.raises(Refusal, match="TP size is 1 in .*, but 2"):
        verb(made.path, tmp_path / "b", launch=COMMAND)
    assert not (tmp_path / "b").exists()
