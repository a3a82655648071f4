import pytest

from moeconv.convert.synthetic import Synthetic


@pytest.fixture
def source(tmp_path):
    folder = Synthetic("nvfp4", experts=10, hidden=256, intermediate=704, layers=3).write(
        tmp_path / "model"
    )
    (folder / "tokenizer.json").write_text("{}")
    (folder / "README.md").write_text("# The model\n")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
