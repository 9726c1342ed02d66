"""vLLM's all-to-all manager: it owns the buffers, which the layers share."""

from __future__ import annotations

from typing import Any, ClassVar

from vllm.distributed.device_communicators.base_device_communicator import All2AllManagerBase
from vllm.logger import init_logger

from ll_ep import Buffer

logger = init_logger("vllm.ll_ep")  # vLLM prints only the loggers under its own name.


class LlEpAll2AllManager(All2AllManagerBase):
    _open: ClassVar[list[Buffer]] = []

    def __init__(self, cpu_group: Any, tcp_store_group: Any = None) -> None:
        super().__init__(cpu_group, tcp_store_group)
        self._buffers: list[Buffer] = []

    def buffer_for(self, moe: Any) -> Buffer:
        nbytes = Buffer.get_low_latency_rdma_size_hint(
            moe.max_num_tokens,
            moe.hidden_dim,
            self.world_size,
            moe.num_experts,
            num_topk=moe.experts_per_token,
        )
        if not self._buffers or self._buffers[-1].num_rdma_bytes < nbytes:
            buffer = Buffer(
                self.cpu_group, num_rdma_bytes=nbytes, low_latency_mode=True, explicitly_destroy=True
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

    def max_sms_used(self) -> int:
        return 0  # None are held between a send and its hook, so none need be kept from the GEMMs.

    def destroy(self) -> None:
        while self._buffers:
            buffer = self._buffers.pop()
            self._open.remove(buffer)
            buffer.destroy()
