"""The one-pass reader gives the files' bytes, and notices damage wherever it lies."""

import os
import resource

import pytest
import torch
from safetensors.torch import load_file

import moeconv
from moeconv.io.writer import FileRecord, checksum
from moeconv.serve import read_ahead, transport
from moeconv.serve.load import fill_layers
from moeconv.serve.slots import Slots
from moeconv.shards.reading import Shards
from moeconv.testing.synthetic import Synthetic
from tests.outputs import flip_last_bit

PIECE = 50_000  # many to a file, and no tensor starts on one
PREFIX = "model.layers.1.mlp.experts"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(transport, "PIECE_BYTES", PIECE)
    monkeypatch.setattr(transport, "LEAST_PIECE_BYTES", PIECE // 8)
    monkeypatch.setenv("MOECONV_LOAD_THREADS", "5")


@pytest.fixture
def shards(source, out):
    return moeconv.shard(source, out, tp=2, verify=False).path


def raw(tensor):
    return tensor.cpu().contiguous().view(-1).view(torch.uint8)


def assert_as_stored(folder, layers):
    stored = {name: t for file in folder.iterdir() for name, t in load_file(file).items()}
    for prefix, tensors in layers.items():
        assert tensors
        for name, tensor in tensors.items():
            assert torch.equal(raw(tensor), raw(stored[f"{prefix}.{name}"])), name


@pytest.mark.parametrize("threads", ["1", "2", "16"])
def test_every_tensor_is_the_files(shards, device, threads, monkeypatch):
    monkeypatch.setenv("MOECONV_LOAD_THREADS", threads)
    rank = moeconv.load_rank(shards, 1, device)
    layers = rank.load()
    assert list(layers) == list(rank) and layers[PREFIX].device.type == device.type
    assert_as_stored(shards / "rank-1", {prefix: each.tensors for prefix, each in layers.items()})
    assert_as_stored(shards / "rank-1", {PREFIX: rank[PREFIX].tensors})


def test_any_architecture_that_runs_the_shards_is_accepted(shards):
    assert len(moeconv.load_rank(shards, 0, arch="sm103")) == 3
    with pytest.raises(moeconv.Refusal, match="--arch sm90"):
        moeconv.load_rank(shards, 0, arch="sm90")


def test_a_tensor_held_twice_fails_every_reader(shards):
    first, second, _ = sorted((shards / "rank-0").iterdir())
    second.write_bytes(first.read_bytes())
    output = Shards.open(shards)
    for _ in range(2):
        with pytest.raises(moeconv.CheckFailed, match="holds a tensor twice"):
            output.entries("rank-0")


def test_each_byte_is_read_once(shards, monkeypatch):
    rank, read, sizes = moeconv.load_rank(shards, 0), os.preadv, []
    rank.load()  # the headers are read once, and kept
    monkeypatch.setattr(os, "preadv", lambda *a: sizes.append(a[1][0].nbytes) or read(*a))
    rank.load()
    assert sum(sizes) == sum(file.stat().st_size for file in (shards / "rank-0").iterdir())


@pytest.mark.parametrize("offset", [4096, PIECE - 1, PIECE, 10 * PIECE + 7, -1])
def test_a_flipped_bit_is_noticed(shards, device, offset):
    file = shards / "rank-0/layer-001.safetensors"
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)
    with pytest.raises(moeconv.CheckFailed, match="layer-001.safetensors does not match"):
        moeconv.load_rank(shards, 0, device).load()
    assert len(moeconv.load_rank(shards, 0, device, check=False).load()) == 3


@pytest.mark.parametrize("threads", ["1", "16"], ids=["as a whole", "by its blocks"])
def test_a_flipped_bit_is_noticed_in_a_file_with_blocks(source, out, device, threads, monkeypatch):
    monkeypatch.setenv("MOECONV_LOAD_THREADS", threads)
    files = moeconv.shard(source, out, verify=False).manifest.files
    assert files["rank-0/layer-001.safetensors"].blocks
    monkeypatch.setattr(transport, "PIECE_BYTES", 5000)  # less than a block
    layers = moeconv.load_rank(out, 0, device).load()
    assert_as_stored(out / "rank-0", {prefix: each.tensors for prefix, each in layers.items()})
    flip_last_bit(out / "rank-0/layer-001.safetensors")
    with pytest.raises(moeconv.CheckFailed, match="layer-001.safetensors does not match"):
        moeconv.load_rank(out, 0, device).load()


@pytest.mark.parametrize("block", range(7))
def test_every_block_of_a_piece_is_checked(tmp_path, block):
    (path := tmp_path / "file").write_bytes(os.urandom(size := 6 * 4096 + 100))  # one piece
    read = transport.FileRead(path, checksum(path, block=4096), [(0, size)])
    with transport.Transport(torch.device("cpu"), 4) as mover:
        assert mover.read([read], hashed=True) == [True]
        flip_last_bit(path, back=size - block * 4096)
        assert mover.read([read], hashed=True) == [False]


def test_more_files_are_read_than_can_be_open(tmp_path):
    reads = []
    for number in range(600):
        (path := tmp_path / str(number)).write_text(path.name)
        reads.append(transport.FileRead(path, checksum(path)))
    flip_last_bit(tmp_path / "431")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 300, limits[1]))
    try:
        with transport.Transport(torch.device("cpu"), 4) as mover:
            assert mover.read(reads, hashed=True) == [number != 431 for number in range(600)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_an_error_in_one_piece_ends_the_load(shards, monkeypatch):
    read = os.preadv

    def failing(descriptor, buffers, offset):
        if offset == 3 * PIECE:
            raise OSError(5, "Input/output error")
        return read(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", failing)
    with pytest.raises(moeconv.Unavailable, match="rank-0/layer-.*: Input/output error"):
        moeconv.load_rank(shards, 0).load()


@pytest.mark.parametrize(("rank", "folders"), [(1, ["common", "rank-1"]), (None, ["common"])])
def test_reading_ahead_covers_what_a_rank_will_open(shards, monkeypatch, rank, folders):
    send, sizes = os.sendfile, []
    monkeypatch.setattr(read_ahead, "_STEP", PIECE)
    monkeypatch.setattr(os, "sendfile", lambda *a: sizes.append(send(*a)))
    for thread in read_ahead.ReadAhead(Shards.open(shards), rank).threads:
        thread.join()
    assert sum(sizes) == sum(f.stat().st_size for n in folders for f in (shards / n).iterdir())


def test_short_reads_are_continued(shards, monkeypatch):
    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, into, at: read(file, [into[0][:9999]], at))
    assert_as_stored(shards / "rank-0", {PREFIX: moeconv.load_rank(shards, 0)[PREFIX].tensors})


def test_a_file_that_shrinks_is_refused(tmp_path):
    (tmp_path / "file").write_bytes(bytes(3 * PIECE))
    with (
        transport.Transport(torch.device("cpu"), 4) as mover,
        pytest.raises(moeconv.Refusal, match="ended while it was being read"),
    ):
        mover.read([transport.FileRead(tmp_path / "file", FileRecord(9 * PIECE, ""))], hashed=True)


def test_a_destination_with_gaps_is_filled(tmp_path, device):
    """As an engine may pad the strides of DeepGEMM's transposed scales."""
    source = Synthetic("mxfp8", experts=3, hidden=256, intermediate=128).write(tmp_path / "model")
    out = moeconv.shard(source, tmp_path / "out", backend="deepgemm", verify=False).path
    want = moeconv.load_rank(out, 0, device)[PREFIX].tensors["gemm1_weights_scale"]
    got = want.new_zeros((*want.shape[:-1], want.shape[-1] + 3))[..., :-3]
    with transport.Transport(device, 2) as mover:
        fill_layers(
            Shards.open(out), {Slots(PREFIX, 0, (0, 1, 2)): {"gemm1_weights_scale": got}}, mover
        )
    assert torch.equal(got, want)


@pytest.mark.parametrize(
    ("cores", "quota", "ranks", "threads"),
    [(16, 99, 1, 16), (16, 99, 8, 2), (2, 99, 8, 1), (192, 999, 8, 16), (192, 24, 8, 3)],
)
def test_ranks_share_the_nodes_cores(monkeypatch, cores, quota, ranks, threads):
    monkeypatch.delenv("MOECONV_LOAD_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(transport, "cpu_quota", lambda: quota)
    assert transport.thread_count(ranks) == threads


@pytest.mark.parametrize(("bound", "threads"), [(48, 12), (4, 4)])
def test_a_rank_that_is_bound_to_its_numa_node_keeps_its_share(monkeypatch, bound, threads):
    monkeypatch.delenv("MOECONV_LOAD_THREADS")
    monkeypatch.setattr(os, "getpgrp", lambda: 7)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range({0: bound, 7: 96}[process]))
    monkeypatch.setattr(transport, "cpu_quota", lambda: 999)
    assert transport.thread_count(8) == threads


@pytest.mark.parametrize("value", ["0", "-1", "many"])
def test_a_bad_thread_count_is_refused(monkeypatch, value):
    monkeypatch.setenv("MOECONV_LOAD_THREADS", value)
    with pytest.raises(moeconv.Refusal, match="MOECONV_LOAD_THREADS is"):
        transport.thread_count()
