import os
import shutil

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
if not shutil.which("nvidia-smi"):  # with no kernel to run, a build would only waste minutes
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"
