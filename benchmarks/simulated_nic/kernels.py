"""Compiles the NICs, and the kernels that call NVSHMEM with this folder's headers in place of NVSHMEM's."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from cuda import pathfinder

from ll_ep.comm.nvshmem.compiler import SOURCES

HERE = Path(__file__).parent
NIC_SOURCE = HERE / "nic.cu"
QUEUE_BYTES = 1 << 20


@cache
def simulated_cubin(source: Path, generation: int) -> bytes:
    from cuda.core import Program, ProgramOptions

    toolkit = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    options = ProgramOptions(
        name=source.name,
        arch=f"sm_{generation}0",
        std="c++17",
        device_as_default_execution_space=True,
        define_macro=("QUEUE_BYTES", str(QUEUE_BYTES)),
        include_path=[str(folder) for folder in (HERE, SOURCES, *toolkit)],
    )
    return bytes(Program(source.read_text(), "c++", options).compile("cubin").code)
