"""vLLM's all-to-all manager: it owns the buffers, which the layers share."""

from __future__ import annotations

import math
import socket
import threading
from itertools import groupby
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.device_communicators.base_device_communicator import All2AllManagerBase
from vllm.logger import init_logger

from ll_ep import Buffer

from . import metrics
from .options import Options

logger = init_logger("vllm.ll_ep")

USE_FABRIC = "VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL"


class LlEpAll2AllManager(All2AllManagerBase):
    _open: ClassVar[list[Buffer]] = []
    _closing = threading.Lock()  # Other threads check the open buffers.

    def __init__(self, cpu_group: Any, tcp_store_group: Any = None) -> None:
        super().__init__(cpu_group, tcp_store_group)
        parallel_config = get_current_vllm_config().parallel_config
        self.support_fault_tolerance = parallel_config.enable_fault_tolerance
        self._timeout_s = Options.current().timeout_for(parallel_config)
        self._buffers: list[Buffer] = []
        self._normal_buffers: list[Buffer] = []
        self._metrics = metrics.open_writer()
        self._known_masks: torch.Tensor | int = 0  # Those that vLLM set are no new fault.

    def buffer_for(self, moe: Any, cap: int) -> Buffer:
        """For the low-latency calls, with up to `cap` tokens a rank."""
        shrinks = self.support_fault_tolerance
        nbytes = Buffer.get_low_latency_rdma_size_hint(
            cap,
            moe.hidden_dim,
            self.world_size,
            moe.num_experts,
            num_topk=moe.experts_per_token * (2 if moe.is_lora_enabled else 1),  # See adapters.py.
            enable_shrink=shrinks,
        )
        if not self._buffers or self._buffers[-1].num_rdma_bytes < nbytes:
            self._buffers.append(
                self._create("decode", moe, 0, nbytes, low_latency_mode=True, enable_shrink=shrinks)
            )
        return self._buffers[-1]

    def normal_buffer_for(self, moe: Any) -> Buffer:
        """For any number of tokens."""
        config, sizes = Buffer.get_dispatch_config(self.world_size), (2 * moe.hidden_dim, self.world_size)
        same_node = config.get_nvl_buffer_size_hint(*sizes)
        if not self._normal_buffers or self._normal_buffers[-1].num_nvl_bytes < same_node:
            remote = config.get_rdma_buffer_size_hint(*sizes, ranks_per_node=self._ranks_per_node())
            self._normal_buffers.append(self._create("prefill", moe, same_node, remote))
        return self._normal_buffers[-1]

    def _ranks_per_node(self) -> int:
        """The longest equal runs of ranks that each lie on one machine."""
        hosts = [""] * self.world_size
        dist.all_gather_object(hosts, socket.gethostname(), self.cpu_group)
        return math.gcd(*(len(list(run)) for _, run in groupby(hosts)))

    def _create(
        self, purpose: str, moe: Any, same_node_bytes: int, remote_bytes: int, **options: Any
    ) -> Buffer:
        buffer = Buffer(
            self.cpu_group,
            same_node_bytes,
            remote_bytes,
            # Where machines share no NVLink, the buffer finds that out and takes the network.
            allow_mnnvl=getattr(envs, USE_FABRIC) or not envs.is_set(USE_FABRIC),
            explicitly_destroy=True,
            timeout_s=self._timeout_s,
            **options,
        )
        logger.info(
            "ll_ep carries the MoE traffic: %s backend, %d MiB for %s",
            buffer.backend,
            buffer.nbytes >> 20,
            purpose,
        )
        self._open.append(buffer)
        if self._metrics:
            self._metrics.add(purpose, buffer, moe.num_experts)
        return buffer

    @classmethod
    def check_all(cls) -> None:
        """Raise what the device has reported so far. It does not wait."""
        with cls._closing:
            for buffer in cls._open:
                buffer.check(wait=False)

    def query_active_mask(self) -> torch.Tensor:
        """Despite vLLM's name for it, 1 is a masked rank."""
        device = self._buffers[0].device if self._buffers else "cpu"
        masks = torch.zeros(len(self._buffers) + 1, self.world_size, dtype=torch.int32, device=device)
        for buffer, row in zip(self._buffers, masks, strict=False):
            buffer.low_latency_query_mask_buffer(row)
        return masks.amax(0)

    def query_fault(self) -> torch.Tensor:
        return (self.query_active_mask() != self._known_masks).any()

    def clean_buffers(self) -> None:
        """vLLM's engines have all stopped before this, and vote before they go on."""
        for buffer in self._buffers:
            buffer.reset(collective=False)
        self._known_masks = 0

    def update_mask(self, rank: int, masked: bool = True) -> None:
        for buffer in self._buffers:
            buffer.low_latency_update_mask_buffer(rank, masked)
            buffer.check()  # A graph that is replayed on another stream must see it.
        known = torch.zeros_like(self.query_active_mask()) + self._known_masks
        known[rank] = int(masked)
        self._known_masks = known

    def max_sms_used(self) -> int:
        return 0  # None are held between a send and its hook, so none need be kept from the GEMMs.

    def destroy(self) -> None:
        if self._metrics:
            self._metrics.close()
        for buffers in (self._buffers, self._normal_buffers):
            while buffers:
                buffer = buffers.pop()
                with self._closing:
                    self._open.remove(buffer)
                buffer.destroy()
