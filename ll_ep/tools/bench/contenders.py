"""The ways of moving tokens that the benchmark compares."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ...api.buffer import Buffer
from ...api.elastic import ElasticBuffer
from ...common.formats import VALUES_PER_SCALE
from .job import Batch, Job

Phases = dict[str, Callable[[], None]]


class Contender(ABC):
    """Set `batch`, and call the phases in order. The experts run between them, and are not timed."""

    batch: Batch
    received: tuple[torch.Tensor, ...]
    y: torch.Tensor
    sums: torch.Tensor
    hook: Any
    link = "gloo"
    format = "bf16"
    has_hooks = True
    can_be_captured = False
    rows_outlive_combine = True
    buffer_bytes: int | None = None

    def __init__(self, job: Job, group: dist.ProcessGroup) -> None:
        self.job, self.ranks = job, group.size()
        self.bf16_row_bytes = 2 * job.model.hidden

    def dispatch_phases(self) -> Phases:
        return self._phases("dispatch", self.dispatch)

    def combine_phases(self) -> Phases:
        return self._phases("combine", self.combine)

    @abstractmethod
    def dispatch(self) -> None:
        """Sets `received`."""

    @abstractmethod
    def run_experts(self) -> None:
        """Sets `y`."""

    @abstractmethod
    def combine(self) -> None:
        """Sets `sums`."""

    @abstractmethod
    def link_bytes(self) -> tuple[int, int]:
        """The payload that this rank's tokens put on links, in dispatch and in combine."""

    @abstractmethod
    def close(self) -> None: ...

    def _phases(self, name: str, call: Callable[[], None]) -> Phases:
        if self.has_hooks and self.job.hooks:
            return {f"{name} send": call, f"{name} hook": lambda: self.hook()}
        return {name: call}


def _place(job: Job, device: torch.device) -> dict[str, Any]:
    return {
        "device": device,
        "backend": job.backend,
        "max_sms": job.max_sms,
        "ranks_per_node": job.ranks_per_node,
    }


class ExpertMajor(Contender):
    """DeepEP's low-latency calls, of any module that has them."""

    def __init__(
        self, job: Job, device: torch.device, group: dist.ProcessGroup, module: str = "ll_ep"
    ) -> None:
        super().__init__(job, group)
        buffer_type = importlib.import_module(module).Buffer
        self.is_ours = buffer_type is Buffer
        hidden, experts, topk = job.model
        sizing = {"num_topk": topk} if self.is_ours else {}
        hint = buffer_type.get_low_latency_rdma_size_hint(job.cap, hidden, self.ranks, experts, **sizing)
        options: dict[str, Any] = {"low_latency_mode": True, "explicitly_destroy": True}
        if self.is_ours:
            options.update(_place(job, device), allow_mnnvl=True)
        else:
            options.update(num_qps_per_rank=experts // self.ranks)
        self.buffer = buffer_type(group, 0, hint, **options)
        self.format = job.format
        self.link = self.buffer.backend if self.is_ours else module
        self.can_be_captured = device.type == "cuda" and self.link != "torch"
        self.buffer_bytes = self.buffer.nbytes if self.is_ours else hint

    def dispatch(self) -> None:
        job, batch = self.job, self.batch
        rows, self.counts, self.handle, _, self.hook = self.buffer.low_latency_dispatch(
            batch.x,
            batch.ids,
            job.cap,
            job.model.experts,
            use_fp8=job.format == "fp8",
            return_recv_hook=job.hooks,
            **self._more_options(),
        )
        self.received = rows if isinstance(rows, tuple) else (rows,)

    def run_experts(self) -> None:
        values, *scales = self.received
        self.y = torch.empty_like(values, dtype=torch.bfloat16)
        for index, count in enumerate(self.counts.tolist()):
            rows = values[index, :count].float()
            if scales:
                rows *= scales[0][index, :count].repeat_interleave(VALUES_PER_SCALE, 1)[:, : rows.shape[1]]
            self.y[index, :count] = rows * self.batch.factors[self.batch.local_experts[index]]

    def combine(self) -> None:
        self.sums, _, self.hook = self.buffer.low_latency_combine(
            self.y, self.batch.ids, self.batch.weights, self.handle, return_recv_hook=self.job.hooks
        )

    def link_bytes(self) -> tuple[int, int]:
        shape, batch = self.job.shape(self.ranks), self.batch
        sent = batch.rows_to_ranks if self.is_ours else batch.rows_to_experts
        return sent * (shape.value_bytes + 4 * shape.scale_words), batch.rows_to_experts * self.bf16_row_bytes

    def close(self) -> None:
        self.buffer.destroy()

    def _more_options(self) -> dict[str, Any]:
        return {}


class Weighted(ExpertMajor):
    """With the weights at dispatch."""

    def link_bytes(self) -> tuple[int, int]:
        return super().link_bytes()[0], self.batch.rows_to_ranks * self.bf16_row_bytes

    def _more_options(self) -> dict[str, Any]:
        return {"topk_weights": self.batch.weights}


class TokenMajor(ExpertMajor):
    """Its rows travel as BF16, so that no quantising goes untimed."""

    def __init__(self, job: Job, device: torch.device, group: dist.ProcessGroup) -> None:
        super().__init__(job, device, group)
        self.format = "bf16"

    def dispatch(self) -> None:
        job, batch = self.job, self.batch
        rows, ids, weights, self.handle, self.hook = self.buffer.dispatch_tokens(
            batch.x,
            batch.ids,
            batch.weights,
            job.cap,
            job.model.experts,
            return_recv_hook=job.hooks,
            **self._more_options(),
        )
        self.received = rows, ids, weights

    def run_experts(self) -> None:
        self.y = self.batch.weighted_here(*self.received)

    def combine(self) -> None:
        self.sums, self.hook = self.buffer.combine_tokens(
            self.y, self.handle, return_recv_hook=self.job.hooks
        )

    def link_bytes(self) -> tuple[int, int]:
        return (each_way := self.batch.rows_to_ranks * self.bf16_row_bytes), each_way


class InSlot(TokenMajor):
    rows_outlive_combine = False

    def _more_options(self) -> dict[str, Any]:
        return {"slot": 0}


class Elastic(Contender):
    """DeepEP V2's calls, as a decode step makes them: with no wait on the host."""

    is_expanded = False

    def __init__(self, job: Job, device: torch.device, group: dist.ProcessGroup) -> None:
        super().__init__(job, group)
        self.buffer = ElasticBuffer(
            group,
            num_max_tokens_per_rank=job.cap,
            hidden=job.model.hidden,
            num_topk=job.model.topk,
            allow_multiple_reduction=not self.is_expanded,
            explicitly_destroy=True,
            **_place(job, device),
        )
        self.link, self.buffer_bytes = self.buffer.backend, self.buffer.nbytes
        self.can_be_captured = device.type == "cuda" and self.link != "torch"

    def dispatch(self) -> None:
        def keep(rows: torch.Tensor, ids: torch.Tensor | None, weights: torch.Tensor, handle: Any) -> None:
            self.received, self.handle = (rows, weights) if ids is None else (rows, ids, weights), handle

        batch, options = self.batch, {"num_experts": self.job.model.experts, "do_cpu_sync": False}
        self._call(
            keep,
            self.buffer.dispatch,
            batch.x,
            batch.ids,
            batch.weights,
            **options,
            do_expand=self.is_expanded,
        )

    def run_experts(self) -> None:
        rows, ids, weights = self.received
        self.y = self.batch.weighted_here(
            rows, ids.where(ids < 0, ids + self.batch.local_experts.start), weights
        )

    def combine(self) -> None:
        def keep(sums: torch.Tensor, _: None) -> None:
            self.sums = sums

        self._call(keep, self.buffer.combine, self.y, self.handle)

    def link_bytes(self) -> tuple[int, int]:
        return (each_way := self.batch.rows_to_ranks * self.bf16_row_bytes), each_way

    def close(self) -> None:
        self.buffer.destroy()

    def _call(
        self, keep: Callable[..., None], call: Callable[..., Any], *inputs: object, **options: object
    ) -> None:
        results = call(*inputs, **options, defer_epilogue=self.job.hooks)
        if self.job.hooks:
            self.hook = lambda: keep(*results.current_stream_wait())
        else:
            keep(*results[:-1])


class Expanded(Elastic):
    """With a row for each token and expert, and one back for each."""

    is_expanded = True

    def run_experts(self) -> None:
        (rows, weights), batch = self.received, self.batch
        ends = self.handle.psum_num_recv_tokens_per_expert
        experts = torch.searchsorted(ends[:-1], torch.arange(len(rows), device=ends.device), right=True)
        self.y = batch.weighted_here(rows, batch.local_experts.start + experts[:, None], weights[:, None])

    def link_bytes(self) -> tuple[int, int]:
        return super().link_bytes()[0], self.batch.rows_to_experts * self.bf16_row_bytes


class Collectives(Contender):
    has_hooks = False

    def __init__(self, job: Job, device: torch.device, group: dist.ProcessGroup) -> None:
        super().__init__(job, group)
        self.link = "nccl" if device.type == "cuda" else "gloo"
        self.group: Any = dist.new_group(backend=self.link)  # Its type differs between torches.

    def close(self) -> None:
        dist.destroy_process_group(self.group)


class AllGather(Collectives):
    """Every rank gets every token, and a reduce-scatter sums what they make of it."""

    def __init__(self, job: Job, device: torch.device, group: dist.ProcessGroup) -> None:
        super().__init__(job, device, group)
        self.can_be_captured = device.type == "cuda"

    def dispatch(self) -> None:
        parts = self.batch.x, self.batch.ids, self.batch.weights
        self.received = tuple(part.new_empty(self.ranks * len(part), part.shape[1]) for part in parts)
        # In one launch, as an engine does it. That needs them all of one type.
        as_bytes = [[each.view(torch.uint8) for each in tensors] for tensors in (self.received, parts)]
        self.group.allgather_into_tensor_coalesced(*as_bytes).wait()

    def run_experts(self) -> None:
        self.y = self.batch.weighted_here(*self.received)

    def combine(self) -> None:
        self.sums = torch.empty_like(self.batch.x)
        self.group.reduce_scatter_tensor_coalesced([self.sums], [self.y]).wait()

    def link_bytes(self) -> tuple[int, int]:
        return (each_way := len(self.batch.x) * (self.ranks - 1) * self.bf16_row_bytes), each_way


class AllToAll(Collectives):
    """A row per token and expert. The host must learn the counts, so no graph can capture it."""

    def dispatch(self) -> None:
        batch = self.batch
        ids, self.order = batch.ids.flatten().sort()
        counts = batch.homes.flatten().bincount(minlength=self.ranks)
        self.sent, self.got = torch.stack([counts, self._swap(counts, None, None)]).tolist()
        rows = batch.x[self.order // self.job.model.topk]
        self.received = self._swap(rows, self.sent, self.got), self._swap(ids, self.sent, self.got)

    def run_experts(self) -> None:
        rows, ids = self.received
        self.y = (rows * self.batch.factors[ids, None]).bfloat16()

    def combine(self) -> None:
        returned = self._swap(self.y, self.got, self.sent)
        by_choice = torch.empty_like(returned).index_copy_(0, self.order, returned)
        weights = self.batch.weights.bfloat16()
        self.sums = torch.bmm(weights[:, None], by_choice.unflatten(0, weights.shape))[:, 0]

    def link_bytes(self) -> tuple[int, int]:
        return (each_way := self.batch.rows_to_experts * self.bf16_row_bytes), each_way

    def _swap(self, rows: torch.Tensor, sent: list[int] | None, got: list[int] | None) -> torch.Tensor:
        received = rows.new_empty(len(rows) if got is None else sum(got), *rows.shape[1:])
        dist.all_to_all_single(received, rows, got, sent, self.group)
        return received


BUILT_IN: dict[str, Callable[[Job, torch.device, dist.ProcessGroup], Contender]] = {
    "ll_ep": ExpertMajor,
    "weighted": Weighted,
    "token-major": TokenMajor,
    "in-slot": InSlot,
    "elastic": Elastic,
    "expanded": Expanded,
    "allgather": AllGather,
    "all-to-all": AllToAll,
}


def open_contender(name: str, job: Job, device: torch.device, group: dist.ProcessGroup) -> Contender:
    return BUILT_IN[name](job, device, group) if name in BUILT_IN else ExpertMajor(job, device, group, name)
