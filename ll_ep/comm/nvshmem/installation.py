"""Where NVSHMEM is. Its headers and device library are taken from beside the host library in use."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from cuda import pathfinder

REMEDY = "install the extra for your CUDA version, as in pip install 'll_ep[nvshmem-cu13]'"


class Installation(NamedTuple):
    host_library: Path
    device_library: Path
    includes: tuple[Path, ...]


@cache
def find_installation() -> Installation:
    try:
        # This gives the library that torch has loaded, if it has.
        host = Path(pathfinder.load_nvidia_dynamic_lib("nvshmem_host").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise RuntimeError(f"NVSHMEM is not installed: {REMEDY}") from None
    device, headers = host.with_name("libnvshmem_device.a"), host.parents[1] / "include"
    if not device.exists() or not (headers / "nvshmem.h").exists():
        raise RuntimeError(f"NVSHMEM's {host} has no device library or headers beside it: {REMEDY}")
    toolkit = {name: pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")}
    if missing := [name for name, folder in toolkit.items() if folder is None]:
        raise RuntimeError(f"NVSHMEM's headers need those of CUDA's {' and '.join(missing)}: {REMEDY}")
    if not (find_spec("nvshmem") and find_spec("cuda.core")):
        raise RuntimeError(f"nvshmem4py or cuda-core is not installed: {REMEDY}")
    return Installation(host, device, (headers, *map(Path, toolkit.values())))


def what_is_missing() -> str:
    try:
        find_installation()
    except RuntimeError as error:
        return str(error)
    return ""
