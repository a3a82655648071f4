"""A node's ranks check, between them, every byte that the engine reads for itself."""

import dataclasses
import os
import shutil

import pytest

import moeconv
from moeconv.io.writer import checksum
from moeconv.serve.shared_check import Share, SharedCheck
from moeconv.shards import shared_files
from moeconv.shards.reading import Shards
from moeconv.testing.synthetic import Synthetic
from tests.outputs import flip_last_bit

LARGE = {"common/a.safetensors": 50_000, "common/b.safetensors": 30_001, "draft/c.bin": 9_000}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    source = Synthetic(experts=2).write(tmp_path_factory.mktemp("source"))
    for name in "README.md", "LICENSE", "generation_config.json", "tokenizer.json":
        (source / name).write_text("{}")
    return moeconv.shard(source, tmp_path_factory.mktemp("out") / "shards", verify=False).path


@pytest.fixture
def output(written, tmp_path):
    return Shards.open(shutil.copytree(written, tmp_path / "copy"))


def with_large_files(output, monkeypatch, block):
    monkeypatch.setattr(shared_files, "SMALL_BYTES", 8000)
    for name, size in LARGE.items():
        (output.path / name).parent.mkdir(exist_ok=True)
        (output.path / name).write_bytes(os.urandom(size))
    files = {name: checksum(output.path / name, block=block) for name in LARGE}
    return Shards(output.path, dataclasses.replace(output.manifest, files=files))


def check(output):
    return SharedCheck(output, "--its-flag")


def fails(output, share):
    try:
        with check(output).hashing_large_files(share, threads=2):
            return False
    except moeconv.CheckFailed:
        return True


@pytest.mark.parametrize("block", [4096, 0], ids=["by blocks", "by whole files"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 16])
def test_damage_anywhere_stops_exactly_one_rank(output, monkeypatch, block, ranks):
    output = with_large_files(output, monkeypatch, block)
    shares = [Share(index, ranks) for index in range(ranks)]
    assert not any(fails(output, share) for share in shares)
    for name, size in LARGE.items():
        for back in (*range(1, size, 4096), size):
            flip_last_bit(output.path / name, back)
            assert sum(fails(output, share) for share in shares) == 1, (name, back)
            flip_last_bit(output.path / name, back)


def test_damage_is_reported_in_place_of_the_error_that_it_causes(output, monkeypatch):
    output = with_large_files(output, monkeypatch, 4096)
    with pytest.raises(KeyError), check(output).hashing_large_files(Share(), threads=2):
        raise KeyError
    flip_last_bit(output.path / "common/b.safetensors")
    with (
        pytest.raises(moeconv.CheckFailed, match="b.safetensors does not match its checksum"),
        check(output).hashing_large_files(Share(), threads=2),
    ):
        raise KeyError


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_an_edited_or_lost_file_is_named_with_another_way_to_make_the_change(output, name):
    flip_last_bit(output.path / name)
    with pytest.raises(moeconv.CheckFailed, match=f"{name} does not match.*use --its-flag"):
        check(output).require_sound_small_files()
    (output.path / name).unlink()
    with pytest.raises(moeconv.CheckFailed, match=f"{name} is missing"):
        check(output).require_sound_small_files()


@pytest.mark.parametrize(
    "name",
    [
        "hf_quant_config.json",
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
        "common/more.safetensors",
        "common/model.safetensors.index.json",
    ],
)
def test_an_added_file_that_an_engine_would_read(output, name):
    output.manifest.files.pop(name, None)
    (output.path / name).parent.mkdir(exist_ok=True)
    (output.path / name).write_text("{}")
    with pytest.raises(moeconv.CheckFailed, match=f"{name} is no part of this output"):
        check(output).require_sound_small_files()


def test_what_no_engine_reads_may_change(output):
    (output.path / "README.md").write_text("Our own notes.")
    (output.path / "LICENSE").unlink()
    shutil.rmtree(output.path / "origin")
    for name in "serve.log", "start.sh", "common/._x.safetensors":
        (output.path / name).touch()
    check(output).require_sound_small_files()
    assert not fails(output, Share())
