"""Builds FlashInfer's trtllm MoE host code, from its wheels, as a library that needs no GPU.

The launcher, its runners and the kernel table are compiled where they are installed. `device.cpp`
stands in for the GPU. The result is cached until this file, that one or a wheel changes.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The last release on PyPI. The later table that FlashInfer itself pins is in no wheel there.
TABLE = "flashinfer-cubin==0.6.13"

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache/launcher"
DATA = Path(importlib.util.find_spec("flashinfer").origin).with_name("data")
FFI = Path(importlib.util.find_spec("tvm_ffi").origin).parent
DEVICE = HERE / "device.cpp"
LAUNCHER = DATA / "csrc/trtllm_fused_moe_kernel_launcher.cu"
HOST_SOURCES = [
    DATA / "csrc/trtllm_batched_gemm_runner.cu",
    DATA / "csrc/trtllm_fused_moe_runner.cu",
    DATA / "csrc/fused_moe/trtllm_backend/trtllm_fused_moe_routing_runner.cu",
    *(
        DATA / f"csrc/nv_internal/cpp/common/{name}.cpp"
        for name in ("envUtils", "logger", "stringUtils", "tllmException")
    ),
    DEVICE,
]
# What the launcher names and the older table's headers lack, by the text that each goes after.
# No kernel of that table has these features, so they change no answer.
LATER_NAMES = {
    "GemmGatedActOptions.h": ("\n  GeGlu,", "SiTuGlu,"),
    "BatchedGemmInterface.h": ("struct OutputBuffers {", "int mRowWidthC = 0, mColumnOffsetC = 0;"),
    "BatchedGemmOptions.h": (
        "struct BatchedGemmOptions : public gemmGatedAct::GemmGatedActOptions {",
        "enum { mFineGrainedConsumerA = 0, mFineGrainedConsumerB = 0, mUseCMultiCast = 0 };",
    ),
}
PRELUDE = """
#ifndef __CUDACC__
#undef __NVCC__  // CUTLASS would take plain C++ for CUDA
#endif
#include <cmath>
#include <dlpack/dlpack.h>
#define kDLCUDA kDLCPU  // the launcher then accepts tensors on the CPU
"""
# CUDA's own calls, and the routing, activation, finalize and quantization kernels. The routing
# kernels' own checks come only with their templates, of which a small file takes a minute.
ON_THE_GPU = re.compile(r"_*cu(da)?[A-Z]|_ZN3moe3dev|_ZN12tensorrt_llm7kernels\d+invoke")


def library():
    wheels = [importlib.metadata.version(n) for n in ("flashinfer-python", "apache-tvm-ffi")]
    recipe = [*wheels, str(FFI), DEVICE.read_text(), Path(__file__).read_text()]
    path = CACHE / f"launcher-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        if missing := [tool for tool in ("g++", "nvcc") if not shutil.which(tool)]:
            sys.exit(f"Building the launcher needs {' and '.join(missing)} on the PATH.")
        print("Building FlashInfer's launcher, which takes a few minutes.", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            _link(_compile(Path(work)), Path(work) / path.name).rename(path)
    return path


def _table():
    """The folder of the table's headers. The wheel's 2 GB of kernels are not unpacked."""
    folder = CACHE / TABLE.replace("==", "-")
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            _run(sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", work, TABLE)
            with zipfile.ZipFile(next(Path(work).glob("*.whl"))) as wheel:
                wanted = re.compile(r"/batched_gemm-[^/]+/include/").search
                wheel.extractall(work, filter(wanted, wheel.namelist()))
            next(Path(work).rglob("include")).rename(folder)
    return folder


def _write_headers(folder):
    export = folder / "flashinfer/trtllm/batched_gemm/trtllmGen_bmm_export"
    shutil.copytree(_table() / export.name, export)
    shutil.copy(_table() / "flashinferMetaInfo.h", folder)
    for name, (place, names) in LATER_NAMES.items():
        before, after = (export / name).read_text().split(place)
        (export / name).write_text(f"{before}{place} {names}{after}")
    # A bare nvcc lacks these libraries. Nothing of them is used but the names of cuBLAS's errors.
    user = DATA / "csrc/nv_internal/include/tensorrt_llm/common/cudaUtils.h"
    errors = sorted(set(re.findall(r"CUBLAS_STATUS_\w+", user.read_text())))
    for name, text in {
        "cublas_v2.h": f"enum cublasStatus_t {{{', '.join(errors)}}};",
        "cublasLt.h": "",
        "nvrtc.h": "",
        "prelude.h": PRELUDE,
    }.items():
        (folder / name).write_text(f"#pragma once\n{text}\n")


def _compile(work):
    _write_headers(work)
    own = ("include", "csrc", "csrc/nv_internal", "csrc/nv_internal/include", "cutlass/include")
    includes = [work, FFI / "include", DATA / "spdlog/include", *(DATA / name for name in own)]
    defines = ["TLLM_GEN_EXPORT_INTERFACE", "TLLM_GEN_EXPORT_FLASHINFER", "TLLM_ENABLE_CUDA"]
    defines += ["ENABLE_BF16", "ENABLE_FP8", "ENABLE_FP4", 'TLLM_GEN_GEMM_CUBIN_PATH=""']
    nvcc = ["nvcc", "-c", "-std=c++17", "-w", "-Xcompiler=-fPIC", "-include", "prelude.h"]
    nvcc += [*(f"-I{path}" for path in includes), *(f"-D{name}" for name in defines)]
    # The launcher defines a few kernels of its own, which are parsed and no more.
    parsed = ["-arch=compute_100a", "-fdevice-syntax-only", "--expt-relaxed-constexpr"]
    sources = {LAUNCHER: parsed} | {source: ["-x", "c++"] for source in HOST_SOURCES}

    def compile_one(source):
        _run(*nvcc, *sources[source], source, "-o", work / f"{source.stem}.o")
        return work / f"{source.stem}.o"

    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count())) as pool:
        return list(pool.map(compile_one, sources))


def _link(objects, path):
    merged = path.with_suffix(".o")
    _run("ld", "--relocatable", *objects, "-o", merged)
    undefined = _run("nm", "--undefined-only", "--format=just-symbols", merged).split()
    options = [f"--defsym={name}=succeed" for name in undefined if ON_THE_GPU.match(name)]
    # -Bsymbolic: the stand-ins must answer even if torch has loaded a real CUDA runtime.
    options += ["--no-undefined", "-Bsymbolic", f"-rpath={FFI}/lib"]
    linker = [f"-Wl,{option}" for option in options]
    _run("g++", "-shared", merged, *linker, f"-L{FFI}/lib", "-ltvm_ffi", "-o", path)
    return path


def _run(*command):
    return subprocess.check_output(command, text=True)


if __name__ == "__main__":
    library()
