"""vLLM's all-to-all manager: it owns the buffers, which the layers share."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed.device_communicators.base_device_communicator import All2AllManagerBase
from vllm.logger import init_logger

from ll_ep import Buffer

from . import options

logger = init_logger("vllm.ll_ep")  # vLLM prints only the loggers under its own name.


class LlEpAll2AllManager(All2AllManagerBase):
    _open: ClassVar[list[Buffer]] = []

    def __init__(self, cpu_group: Any, tcp_store_group: Any = None) -> None:
        super().__init__(cpu_group, tcp_store_group)
        config = get_current_vllm_config()
        self.support_fault_tolerance = config.parallel_config.enable_fault_tolerance
        self._timeout_s = options.timeout_s(config.additional_config, self.support_fault_tolerance)
        self._buffers: list[Buffer] = []
        self._known_masks: torch.Tensor | int = 0  # Those that vLLM set are no new fault.

    def buffer_for(self, moe: Any) -> Buffer:
        nbytes = Buffer.get_low_latency_rdma_size_hint(
            moe.max_num_tokens,
            moe.hidden_dim,
            self.world_size,
            moe.num_experts,
            num_topk=moe.experts_per_token,
            enable_shrink=self.support_fault_tolerance,
        )
        if not self._buffers or self._buffers[-1].num_rdma_bytes < nbytes:
            buffer = Buffer(
                self.cpu_group,
                num_rdma_bytes=nbytes,
                low_latency_mode=True,
                explicitly_destroy=True,
                enable_shrink=self.support_fault_tolerance,
                timeout_s=self._timeout_s,
            )
            logger.info(
                "ll_ep carries the MoE traffic: %s backend, %d MiB", buffer.backend, buffer.nbytes >> 20
            )
            self._buffers.append(buffer)
            self._open.append(buffer)
        return self._buffers[-1]

    @classmethod
    def check_all(cls) -> None:
        """A replayed graph makes no Python call, so each step ends by asking what the device reported."""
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
        while self._buffers:
            buffer = self._buffers.pop()
            self._open.remove(buffer)
            buffer.destroy()
