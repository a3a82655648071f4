"""The Python environments that producers run in.

Those that need other package versions get a thin virtual environment, which sees the running
one's packages behind its own. So torch is never installed twice.
"""

import os
import shutil
import site
import subprocess
import sys
import venv
from importlib import metadata, util
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]

TOOLCHAINS = {
    "current": [],
    "llmcompressor": ["llmcompressor==0.15.0", "compressed-tensors==0.20.1"],
    "modelopt-0.37": ["nvidia-modelopt==0.37.0", "transformers==4.56.2"],
}

OFFLINE = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "disabled",
}


def run_module(toolchain, module, *arguments):
    """Run `python -m module` in a toolchain, which is installed first if need be."""
    _run([_python(toolchain), "-m", module, *arguments], os.environ | OFFLINE)


def _python(toolchain):
    if not TOOLCHAINS[toolchain]:
        return sys.executable
    requirements = [*TOOLCHAINS[toolchain], f"torch=={metadata.version('torch')}"]
    folder = REPOSITORY / ".cache" / "toolchains" / toolchain
    python, receipt = folder / "bin" / "python", folder / "installed.txt"
    contents = "\n".join([sys.prefix, *requirements])
    if not receipt.exists() or receipt.read_text() != contents:
        shutil.rmtree(folder, ignore_errors=True)
        venv.create(folder, symlinks=True, with_pip=util.find_spec("pip") is None)
        packages = next(folder.glob("lib/python*/site-packages"))
        (packages / "parent.pth").write_text("\n".join(site.getsitepackages()))
        _run([python, "-m", "pip", "install", "--no-compile", *requirements], os.environ)
        receipt.write_text(contents)
    return python


def _run(command, environment):
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[:3]} exited with {done.returncode}:\n{done.stderr[-6000:]}")
