import numpy as np
import pytest
import torch

from moeconv.formats.dtypes import E4M3, E8M0, round_to_e4m3
from moeconv.layouts import arrays


def octets(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


VIEWS = {
    "short runs": lambda: octets(8, 4, 32, 64, 4).transpose(0, 3, 2, 1, 4),
    "reversed axis": lambda: octets(2, 64, 8, 256)[::-1].transpose(1, 0, 2, 3),
    "columns of odd width": lambda: octets(40, 8, 4, 300)[..., 7:107].transpose(0, 2, 1, 3),
    "broadcast": lambda: np.broadcast_to(octets(4096, 1, 8), (4096, 4, 8)),
    "transposed": lambda: octets(512, 264).T,
    "transposed, not in eights": lambda: octets(515, 263).T,
    "transposed and interleaved": lambda: octets(2, 256, 320).transpose(2, 1, 0),
    "floats": lambda: octets(300, 400).astype(np.float32).T,
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_tuned_copy_equals_numpys_in_both_directions(name):
    view = VIEWS[name]()
    assert view.nbytes >= arrays._WORTH_TUNING
    dense = arrays.contiguous(view)
    assert dense.flags.c_contiguous
    assert np.array_equal(dense, view)
    if view.flags.writeable:
        arrays.copy(view, dense + 1)
        assert np.array_equal(view, dense + 1)


@pytest.mark.parametrize("shape", [(5,), (3, 1000), (2, 3, 5000), (700, 9)])
def test_chunks_cover_an_array_in_order(monkeypatch, shape):
    monkeypatch.setattr(arrays, "CHUNK", 1024)
    data = octets(*shape)
    pieces = list(arrays.chunks(data))
    assert max(piece.nbytes for piece in pieces) <= 1024
    assert b"".join(piece.tobytes() for piece in pieces) == data.tobytes()


@pytest.mark.parametrize(("table", "dtype"), [(E4M3, "float8_e4m3fn"), (E8M0, "float8_e8m0fnu")])
def test_bytes_mean_what_they_mean_in_torch(table, dtype):
    theirs = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype)).float()
    assert np.array_equal(table, theirs.numpy(), equal_nan=True)


def test_rounding_to_e4m3_is_torchs_at_every_tie_and_in_between():
    ties = (E4M3[:126] + E4M3[1:127]) / 2
    anywhere = 2 ** np.random.default_rng(0).uniform(-12, 8.8, 10_000)
    values = np.concatenate([E4M3[:127], ties, -ties, anywhere]).astype(np.float32)
    theirs = torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8)
    assert np.array_equal(round_to_e4m3(values), theirs.numpy())
