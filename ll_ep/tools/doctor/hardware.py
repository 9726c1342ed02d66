"""Checks of this rank's GPU and network devices."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from ...comm.nvshmem.nics import has_network, network_devices, rdma_ports, read_or_empty
from .findings import FAIL, OK, WARN, Finding

LEAST_CAPABILITY = (8, 0)
DRIVER = Path("/proc/driver/nvidia")


def _driver_cuda_version() -> tuple[int, int] | None:
    from cuda.bindings import driver

    try:
        return divmod(int(driver.cuDriverGetVersion()[1]) // 10, 100)
    except RuntimeError:  # There is no libcuda.
        return None


def why_no_gpu(status: str) -> Finding:
    if torch.version.cuda is None:
        return Finding("GPU", status, "this torch is built without CUDA", "Install a CUDA build of torch")
    if (offered := _driver_cuda_version()) is None:
        remedy = "Install it. In a container, pass the GPUs in, as with docker run --gpus all"
        return Finding("GPU", status, "there is no NVIDIA driver", remedy)
    if offered[0] < int(torch.version.cuda.partition(".")[0]):
        detail = f"the driver offers CUDA {offered[0]}.{offered[1]}, but torch needs {torch.version.cuda}"
        return Finding("GPU", status, detail, f"Update the driver, or install a torch for CUDA {offered[0]}")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return Finding("GPU", status, f"CUDA_VISIBLE_DEVICES={visible!r} leaves none", "Unset or correct it")
    return Finding("GPU", status, "the driver finds none that it can use", "See what nvidia-smi says")


def check_gpu(device: torch.device) -> Iterator[Finding]:
    release = next(
        (word for word in read_or_empty(DRIVER / "version").split() if word[0].isdigit()), "NVIDIA's"
    )
    yield Finding("driver", OK, "{}, for CUDA {}.{}".format(release, *_driver_cuda_version() or (0, 0)))

    gpu = torch.cuda.get_device_properties(device)
    detail = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    if (gpu.major, gpu.minor) < LEAST_CAPABILITY:
        yield Finding("GPU", FAIL, detail, "The kernels need sm_80 or later: pass backend='torch'")
    else:
        yield Finding("GPU", OK, detail)

    others = [index for index in range(torch.cuda.device_count()) if index != device.index]
    if apart := [index for index in others if not torch.cuda.can_device_access_peer(device.index, index)]:
        remedy = "Choose GPUs that nvidia-smi topo -p2p r shows as OK, or turn off PCIe ACS and the IOMMU"
        yield Finding("peer access", WARN, f"GPU {device.index} cannot reach GPUs {apart}", remedy)
    else:
        yield Finding(
            "peer access", OK, "to every other visible GPU" if others else "only one GPU is visible"
        )


def check_nics(are_needed: bool) -> Finding:
    if not (devices := network_devices()):
        if are_needed and not has_network():
            remedy = (
                "Load the RDMA drivers. In a container, pass in /dev/infiniband and use the host's network"
            )
            return Finding("NICs", FAIL, "no RDMA device, but the ranks are on several machines", remedy)
        return Finding("NICs", OK, "no RDMA device, which one machine does not need")
    ports = rdma_ports()
    listed = [f"{port.name} {port.link_layer} {port.rate} {port.state}" for port in ports]
    detail = "; ".join(listed or devices)
    if ports and not any(port.is_active for port in ports):
        remedy = "No port is active: check the cables and the subnet manager with ibstat"
        return Finding("NICs", FAIL if are_needed else WARN, detail, remedy)
    return Finding("NICs", OK, detail)
