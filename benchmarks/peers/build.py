"""Fetches FlashInfer's wheel, and compiles the one-sided kernels in it for Hopper. It needs nvcc, and no GPU.

python -m benchmarks.peers.build
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

FOLDER = Path(".toolchains/one_sided")
LIBRARY = FOLDER / "one_sided.so"
# The last two only for their headers.
WHEELS = (
    "flashinfer-python==0.7.8",
    "apache-tvm-ffi==0.1.16",
    "nvidia-cublas==13.*",
    "nvidia-curand==10.4.*",
)
# These lie in the wheel's flashinfer/data. FlashInfer's own build of the module lists the same sources.
SOURCES = (
    "csrc/nvlink_one_sided_alltoall.cu",
    "csrc/nvlink_one_sided_sentinel.cu",
    "csrc/nv_internal/tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu",
    "csrc/nv_internal/cpp/common/envUtils.cpp",
    "csrc/nv_internal/cpp/common/tllmException.cpp",
    "csrc/nv_internal/cpp/common/logger.cpp",
    "csrc/nv_internal/cpp/common/stringUtils.cpp",
)
HEADERS = (
    "include",
    "csrc",
    "csrc/nv_internal",
    "csrc/nv_internal/include",
    "cutlass/include",
    "spdlog/include",
)
SENTINEL_KERNELS = "include/flashinfer/comm/moe_alltoall_sentinel.cuh"


def main() -> None:
    if not (data := FOLDER / "flashinfer/data").exists():
        subprocess.check_call(
            [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={FOLDER}", *WHEELS]
        )
    # The wheel compiles these for Blackwell alone.
    for_hopper = (
        (data / SENTINEL_KERNELS).read_text().replace("__CUDA_ARCH__ == 1000", "__CUDA_ARCH__ == 900")
    )
    (data / SENTINEL_KERNELS).write_text(for_hopper)
    folders = [*(data / each for each in HEADERS), FOLDER / "tvm_ffi/include", FOLDER / "nvidia/cu13/include"]
    command = [
        "nvcc",
        "-std=c++17",
        "-O3",
        "-arch=sm_90a",
        "-use_fast_math",
        "--expt-relaxed-constexpr",
        "-w",
    ]
    command += ["-DNDEBUG", "-DENABLE_BF16", "-Xcompiler=-fPIC", "-shared", f"-o={LIBRARY}"]
    subprocess.check_call([*command, *(f"-I{each}" for each in folders), *(data / each for each in SOURCES)])


if __name__ == "__main__":
    main()
