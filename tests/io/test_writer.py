import errno
import os
from unittest import mock

import pytest

from moeconv.io.writer import FileWriter, pack
from moeconv.runtime.progress import ignore


@pytest.mark.parametrize(
    ("sizes", "files"),
    [
        ([], []),
        ([500, 500, 500], ["ab", "c"]),
        ([500, 501, 499], ["a", "bc"]),
        ([1, 5000, 1, 1], ["a", "b", "cd"]),
    ],
)
def test_tensors_fill_files_in_order(sizes, files):
    tensors = {name: ("U8", (size,)) for name, size in zip("abcd", sizes, strict=False)}
    header = 4096 + 2 * 201  # of two tensors
    assert ["".join(file) for file in pack(tensors.items(), header + 1000)] == files


def test_a_write_that_fails_only_at_close_is_named_and_leaves_no_file(tmp_path):
    """As on NFS."""
    path = tmp_path / "file"
    with pytest.raises(OSError) as raised, FileWriter(path, b"header", {}, ignore) as writer:
        failure = OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        writer._file = mock.Mock(wraps=(real := writer._file), close=mock.Mock(side_effect=failure))
        writer.finish()
    real.close()
    assert (raised.value.filename, path.exists()) == (str(path), False)
