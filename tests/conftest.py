import os
import shutil

import pytest

from moeconv.testing.synthetic import Synthetic

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
if not shutil.which("nvidia-smi"):  # with no kernel to run, a build would only waste minutes
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"

# It compiles for minutes. scripts/test-launcher names it, which overrides this.
collect_ignore = ["launcher"]


@pytest.fixture
def source(tmp_path):
    folder = Synthetic("nvfp4", experts=10, hidden=256, intermediate=704, layers=3).write(
        tmp_path / "model"
    )
    (folder / "tokenizer.json").write_text("{}")
    (folder / "README.md").write_text("# The model\n")
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
