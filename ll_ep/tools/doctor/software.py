"""Checks of what is installed."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec

import torch

from ...comm.nvshmem import installation, library, nics
from .findings import FAIL, OK, WARN, Finding

REINSTALL = "install ll_ep again with pip's --force-reinstall --no-deps --no-cache-dir"
KERNEL_MODULES = [
    f"ll_ep.native.{name}" for name in ("_kernels", "_comm", "_normal_kernels", "_permute_kernels")
]
# An engine's supported versions, and the variable that can keep it from loading a plugin.
ENGINES = {
    "vllm": (("0.34", "0.35", "0.36"), "VLLM_PLUGINS"),
    "sglang": (("0.5.22", "0.5.23", "1.0.1"), "SGLANG_PLUGINS"),
}


def version_of(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def check_versions() -> Finding:
    ours = version_of("ll_ep") or "(not installed)"
    return Finding(
        "software", OK, f"ll_ep {ours}, torch {torch.__version__}, Python {platform.python_version()}"
    )


def check_kernels(capability: tuple[int, int] | None, if_missing: str) -> Finding:
    if find_spec("ll_ep.native._kernels") is None:
        cause = "ll_ep was installed without its CUDA kernels, because no nvcc was found"
        remedy = f"Install CUDA 12 or 13, put nvcc on the PATH or set CUDA_HOME, and {REINSTALL}"
        return Finding("kernels", if_missing, cause, remedy)
    try:
        first, *_ = [import_module(name) for name in KERNEL_MODULES]
        built = first.ARCHITECTURES  # One build makes them all.
    except (ImportError, AttributeError) as error:
        return Finding("kernels", FAIL, f"they do not load: {error}", f"On this machine, {REINSTALL}")
    return judge_architectures([divmod(each // 10, 10) for each in built], capability)


def judge_architectures(built: Sequence[tuple[int, int]], gpu: tuple[int, int] | None) -> Finding:
    """Machine code runs on later GPUs of the same major version. The newest also comes as PTX."""
    detail = "built for " + ", ".join(f"sm_{major}{minor}" for major, minor in built)
    if gpu is None or any(each[0] == gpu[0] and each <= gpu for each in built):
        return Finding("kernels", OK, detail)
    detail += f", but the GPU is sm_{gpu[0]}{gpu[1]}"
    remedy = f"Set LL_EP_CUDA_ARCHS={gpu[0]}{gpu[1]}, and {REINSTALL}"
    if max(built) < gpu:
        return Finding("kernels", WARN, f"{detail}, so the driver must compile their PTX", remedy)
    return Finding("kernels", FAIL, detail, remedy)


def check_nvshmem(is_needed: bool) -> Finding:
    if missing := installation.what_is_missing():
        cause, _, remedy = missing.rpartition(": ")
        if is_needed:
            return Finding("NVSHMEM", FAIL, cause, remedy[0].upper() + remedy[1:])
        return Finding("NVSHMEM", WARN, cause, f"For GPUs on several nodes, {remedy}")
    transport = os.environ.get("NVSHMEM_REMOTE_TRANSPORT", "ibrc")
    version, path = library.version(), installation.find_installation().host_library
    obstacle = nics.obstacle_to_ibgda(version)
    if os.environ.get(nics.ENABLE_IBGDA, "0" if obstacle else "1").lower() not in ("0", "false", "no", "n"):
        transport = f"IBGDA, or else {transport}"
    detail = f"{version} in {path.parent}; it will be asked for transport {transport}"
    if obstacle and is_needed:
        return Finding("NVSHMEM", WARN, f"{detail}. {obstacle}", "Install a later NVSHMEM on every node")
    return Finding("NVSHMEM", OK, detail)


def check_engines() -> Iterator[Finding]:
    installed = {name: version for name in ENGINES if (version := version_of(name))}
    if not installed:
        yield Finding("engines", OK, f"neither {' nor '.join(ENGINES)} is installed")
    for name, version in installed.items():
        supported, variable = ENGINES[name]
        if not f"{version.partition('+')[0]}.".startswith(tuple(f"{each}." for each in supported)):
            detail = f"{name} {version}, but the plugin is tested with {', '.join(supported)}"
            yield Finding(
                "engines", WARN, detail, f"If --ep-backend is refused, install {name} {supported[-1]}"
            )
        elif "ll_ep" not in os.environ.get(variable, "ll_ep").split(","):
            detail = f"{name} {version} will not load the plugin"
            yield Finding("engines", WARN, detail, f"Add ll_ep to {variable}")
        else:
            yield Finding("engines", OK, f"{name} {version}")
