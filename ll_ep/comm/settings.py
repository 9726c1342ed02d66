"""What a buffer was asked for: checked on each rank, and then agreed among them."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from ..common.shape import MAX_RANKS, within
from .rendezvous import Rendezvous

BACKEND_NAMES = ("cuda", "torch")
MAX_TIMEOUT_NS = 2**63
MIN_SMS = 2  # dispatch_send has one block for the routing, and the others for the tokens.
NO_KERNELS = (
    "ll_ep was installed without its CUDA kernels, because no nvcc was found. Install CUDA 12 or 13, put "
    "nvcc on the PATH or set CUDA_HOME, and install ll_ep again with pip's --force-reinstall --no-deps "
    "--no-cache-dir. Or pass backend='torch', which is far slower"
)


@dataclass(frozen=True)
class Links:
    """How ranks may reach each other."""

    ranks_per_node: int | None = None
    queue_pairs: int = 24
    nvlink: bool = True
    fabric: bool = False

    @staticmethod
    def checked(ranks_per_node: int | None, queue_pairs: int, nvlink: bool, fabric: bool) -> Links:
        if ranks_per_node is not None:
            ranks_per_node = within("ranks_per_node", ranks_per_node, 1, MAX_RANKS, "or leave it out")
        return Links(ranks_per_node, max(int(queue_pairs or 0), 1), bool(nvlink), bool(fabric))


@dataclass(frozen=True)
class Settings:
    nbytes: int
    device: torch.device
    backend: str | None
    timeout_s: float
    max_sms: int | None
    shrink: bool = False
    links: Links = Links()
    sums_within_nodes: bool = False

    @property
    def timeout_ns(self) -> int:
        return min(int(self.timeout_s * 1e9), MAX_TIMEOUT_NS)

    @property
    def usable_sms(self) -> int:
        sms: int = torch.cuda.get_device_properties(self.device).multi_processor_count
        return min(self.max_sms or sms, sms)

    @staticmethod
    def checked(
        nbytes: int,
        device: torch.device | str | int | None,
        backend: str | None,
        timeout_s: float,
        max_sms: int | None,
        shrink: bool,
        links: Links,
        sums_within_nodes: bool,
    ) -> Settings:
        if not 0 < timeout_s < math.inf:
            raise ValueError(f"timeout_s is {timeout_s}, but must be a positive, finite number of seconds")
        if operator.index(nbytes) <= 0:
            raise ValueError(f"num_rdma_bytes is {nbytes}: pass Buffer.get_low_latency_rdma_size_hint(...)")
        if backend is not None and backend not in BACKEND_NAMES:
            raise ValueError(f"backend is {backend!r}, but must be one of {BACKEND_NAMES}, or None to choose")
        if max_sms is not None and operator.index(max_sms) < MIN_SMS:
            raise ValueError(f"max_sms is {max_sms}, but must be at least {MIN_SMS}, or None for all")
        chosen = _full_device(device)
        if backend == "cuda" and chosen.type != "cuda":
            raise ValueError(f"backend='cuda' needs a CUDA device, not {chosen}: leave backend out")
        return Settings(
            int(nbytes), chosen, backend, timeout_s, max_sms, bool(shrink), links, bool(sums_within_nodes)
        )


def _full_device(device: torch.device | str | int | None) -> torch.device:
    """The device as its tensors will name it."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device is {chosen}, but must be the CPU or one of {torch.cuda.device_count()} CUDA GPUs"
        )
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def agree(rendezvous: Rendezvous, settings: Settings, low_latency_mode: bool) -> Settings:
    """The settings with the largest size that any rank asked for, since all must have one layout."""
    shared = {
        "low_latency_mode": bool(low_latency_mode),
        "device": settings.device.type,
        "backend": settings.backend,
        "enable_shrink": settings.shrink,
        "ranks_per_node": settings.links.ranks_per_node,
        "allow_nvlink_for_low_latency_mode": settings.links.nvlink,
        "allow_mnnvl or use_fabric": settings.links.fabric,
        "allow_multiple_reduction": settings.sums_within_nodes,
    }
    sizes, *choices = zip(*rendezvous.gather((settings.nbytes, *shared.values())), strict=True)
    for name, values in zip(shared, choices, strict=True):
        for peer, value in enumerate(values):
            if value != values[0]:
                raise ValueError(
                    f"rank 0 and rank {peer} disagree on {name} ({values[0]} and {value}): pass the same"
                )
    return replace(settings, nbytes=max(sizes))


def require_kernels(module: str) -> None:
    if find_spec(f"ll_ep.native.{module}") is None:
        raise RuntimeError(NO_KERNELS)
