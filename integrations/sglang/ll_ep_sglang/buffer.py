"""The buffers that SGLang's DeepEP dispatchers share: one for decode, and one for prefill."""

from __future__ import annotations

import functools
import logging
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.moe.token_dispatcher import deepep
from sglang.srt.runtime_context import get_device, get_parallel

from ll_ep import Buffer

from .limits import chosen_cap

logger = logging.getLogger("ll_ep")

METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # SGLang sets it under --enable-metrics.


class LayerShape(NamedTuple):
    hidden: int
    experts: int
    topk: int


@dataclass
class Buffers:
    """A draft model may need larger ones than the target did, whose graphs keep theirs."""

    shapes: set[LayerShape] = field(default_factory=set)
    are_sized: bool = False
    decode: list[Buffer] = field(default_factory=list)
    prefill: list[Buffer] = field(default_factory=list)


buffers = Buffers()


def note_layer(dispatcher: Any, *_arguments: object, **_keywords: object) -> None:
    """Follows the creation of each layer's dispatcher."""
    dispatcher.num_max_dispatch_tokens_per_rank = chosen_cap()
    buffers.shapes.add(LayerShape(dispatcher.hidden_size, dispatcher.num_experts, dispatcher.router_topk))
    buffers.are_sized = False


def shared_buffer(
    group: Any,
    hidden_size: int,
    param_bytes: int,
    deepep_mode: Any,
    num_max_dispatch_tokens_per_rank: int,
    num_experts: int,
) -> Buffer:
    """In place of `get_deepep_buffer`. It creates what is missing, and returns the one for prefill if any."""
    if not buffers.are_sized:
        if deepep_mode.enable_low_latency():
            _size_for_decode(group, num_experts)
        if deepep_mode.enable_normal():
            _size_for_prefill(group, num_experts)
        buffers.are_sized = True
        state = deepep.DeepEPBuffer._state()  # SGLang reads these back itself.
        state.buffer = (buffers.prefill or buffers.decode)[-1]
        state.hidden_size, state.num_experts = hidden_size, num_experts
        state.num_max_dispatch_tokens_per_rank = num_max_dispatch_tokens_per_rank
    return (buffers.prefill or buffers.decode)[-1]


def _size_for_decode(group: Any, experts: int) -> None:
    hint = Buffer.get_low_latency_rdma_size_hint
    nbytes = max(
        hint(chosen_cap(), each.hidden, group.size(), each.experts, num_topk=each.topk)
        for each in buffers.shapes
    )
    if not buffers.decode or buffers.decode[-1].num_rdma_bytes < nbytes:
        buffers.decode.append(_create("decode", group, experts, 0, nbytes))


def _size_for_prefill(group: Any, experts: int) -> None:
    chosen, ranks = deepep.DeepEPConfig.get_instance(), group.size()
    if hasattr(chosen, "resolve_topology"):  # From SGLang 1.0 on.
        chosen.resolve_topology(group)
    configs = (
        chosen.normal_dispatch_config or Buffer.get_dispatch_config(ranks),
        chosen.normal_combine_config or Buffer.get_combine_config(ranks),
    )
    row_bytes = torch.bfloat16.itemsize * max(each.hidden for each in buffers.shapes)
    node = get_parallel().launch_world_size // get_parallel().nnodes
    same_node = max(config.get_nvl_buffer_size_hint(row_bytes, ranks) for config in configs)
    remote = max(
        config.get_rdma_buffer_size_hint(row_bytes, ranks, ranks_per_node=node) for config in configs
    )
    if not buffers.prefill or buffers.prefill[-1].num_nvl_bytes < same_node:
        buffers.prefill.append(_create("prefill", group, experts, same_node, remote))


def _create(purpose: str, group: Any, experts: int, same_node_bytes: int, remote_bytes: int) -> Buffer:
    buffer = Buffer(
        group,
        same_node_bytes,
        remote_bytes,
        low_latency_mode=purpose == "decode",
        allow_mnnvl=torch.cuda.is_available() and deepep._is_mnnvl_fabric_supported(),
        # Sooner than SGLang's watchdog, which would end the server without naming the silent rank.
        timeout_s=get_device().watchdog_timeout / 2,
    )
    logger.info(
        "ll_ep carries the expert traffic: %s backend, %d MiB for %s",
        buffer.backend,
        buffer.nbytes >> 20,
        purpose,
    )
    if METRICS_FOLDER in os.environ:
        _metrics().add(purpose, buffer, experts)
    return buffer


@functools.cache
def _metrics() -> Any:
    # Imported late, since prometheus-client looks for that folder as it loads, and the launcher has none yet.
    from ll_ep.statistics.multiprocess import MetricsWriter

    return MetricsWriter(os.environ[METRICS_FOLDER])


def raise_faults(*_arguments: object, **_keywords: object) -> None:
    """Raise what the device has reported so far, such as a `PeerTimeout`."""
    for buffer in (*buffers.decode, *buffers.prefill):
        buffer.check(wait=False)


def end_forward(*_arguments: object, **_keywords: object) -> None:
    """A pipeline stage hands its results to another process, which cannot see its faults. So it waits."""
    is_on_gpu = any(buffer.device.type == "cuda" for buffer in buffers.decode or buffers.prefill)
    if is_on_gpu and get_parallel().pp_size > 1 and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()
    raise_faults()
