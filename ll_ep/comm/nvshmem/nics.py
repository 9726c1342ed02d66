"""This machine's RDMA devices, and the transport that NVSHMEM can use with them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

DEVICE_CLASSES = Path("/sys/class")
ENABLE_IBGDA = "NVSHMEM_IB_ENABLE_IBGDA"
# Up to this release, IBGDA passes an uninitialised ibv_ah_attr, which RoCE's drivers may refuse. See issue 21
# of NVIDIA/nvshmem.
LAST_WITH_ROCE_FAULT = (3, 4, 5)


class Port(NamedTuple):
    name: str
    state: str
    link_layer: str
    rate: str

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"


def read_or_empty(path: Path) -> str:
    """Nothing, where the kernel or a container does not offer the file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def network_devices() -> list[str]:
    """InfiniBand, RoCE and EFA devices are in the first class, and Slingshot ones in the second."""
    return sorted(path.name for kind in ("infiniband", "cxi") for path in DEVICE_CLASSES.glob(f"{kind}/*"))


def has_network() -> bool:
    """A container can see the host's devices in /sys and lack them in /dev. Whoever names a transport
    knows better."""
    usable = [*Path("/dev/infiniband").glob("uverbs*"), *Path("/dev").glob("cxi*")]
    return bool(usable) or "NVSHMEM_REMOTE_TRANSPORT" in os.environ


def rdma_ports() -> list[Port]:
    return [
        Port(
            f"{port.parents[1].name}:{port.name}",
            read_or_empty(port / "state").partition(": ")[2],
            read_or_empty(port / "link_layer"),
            read_or_empty(port / "rate"),
        )
        for port in sorted(DEVICE_CLASSES.glob("infiniband/*/ports/*"))
    ]


def obstacle_to_ibgda(version: str) -> str:
    """NVSHMEM tries no other transport if connecting fails, and cannot be started twice."""
    link_layers = {port.link_layer for port in rdma_ports() if port.is_active}
    if link_layers == {"Ethernet"} and tuple(map(int, version.split("."))) <= LAST_WITH_ROCE_FAULT:
        return f"IBGDA can fail to connect over RoCE in NVSHMEM {version}"
    return ""
