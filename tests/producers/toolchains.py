"""The Python environments that producers run in.

Those that need other package versions get a thin virtual environment, which sees the running
one's packages behind its own. So torch is never installed twice.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]

TOOLCHAINS = ("current", "llmcompressor", "modelopt-0.37")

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
    if toolchain == "current":
        return sys.executable
    make = ["bash", "-ec", f". scripts/venv producer-{toolchain}"]
    _run(make, os.environ | {"PYTHON": sys.executable})
    return REPOSITORY / f".venv-producer-{toolchain}" / "bin" / "python"


def pins(toolchain):
    """The releases that decide what a toolchain's producers write."""
    lock = "main" if toolchain == "current" else f"producer-{toolchain}"
    text = (REPOSITORY / "requirements" / f"{lock}.txt").read_text()
    producers = "compressed-tensors|llmcompressor|nvidia-modelopt|transformers"
    return re.findall(rf"^(?:{producers})==\S+", text, re.MULTILINE)


def _run(command, environment):
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[:3]} exited with {done.returncode}:\n{done.stderr[-6000:]}")
