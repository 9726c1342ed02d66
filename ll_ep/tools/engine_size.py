"""`ll-ep size --engine`: the GPU memory that an engine's plugin allocates on each rank.

The plugins' tests hold these sizes to the buffers that they really create.
"""

from __future__ import annotations

import json
import math
from typing import Any

from ..api.buffer import Buffer
from ..comm.nvshmem.footprint import estimated_bytes
from ..common.addresses import align
from ..low_latency.layout import BufferLayout
from .models import Model
from .table import format_table, mebibytes

DEFAULT_CAPS = {"vllm": 256, "sglang": 128}
MASKED_GEMM_ROWS = 256
PAGE_BYTES = 2 << 20


def engine_sizes(
    engine: str, model: Model, cap: int, ranks: int, ranks_per_node: int, shrink: bool
) -> dict[str, int]:
    config, row = Buffer.get_dispatch_config(ranks), (2 * model.hidden, ranks)
    same_node = config.get_nvl_buffer_size_hint(*row)
    remote = config.get_rdma_buffer_size_hint(*row, ranks_per_node=min(ranks_per_node, ranks))
    sizes = (model.hidden, ranks, model.experts)
    if engine == "vllm":
        cap = align(cap, MASKED_GEMM_ROWS // math.gcd(MASKED_GEMM_ROWS, ranks))
    hint = Buffer.get_low_latency_rdma_size_hint(cap, *sizes, num_topk=model.topk, enable_shrink=shrink)
    spans_nodes = ranks > ranks_per_node
    decode = BufferLayout.within(hint, ranks).for_kernels(shrink, spans_nodes).nbytes
    # With fault tolerance, prefill goes in chunks.
    prefill = 0 if shrink else same_node + remote * spans_nodes
    if not spans_nodes:  # NVSHMEM's heap has no such pages.
        decode, prefill = align(decode, PAGE_BYTES), align(prefill, PAGE_BYTES)
    parts = {"decode": decode, "prefill": prefill, "nvshmem": estimated_bytes(ranks) * spans_nodes}
    return {"ranks": ranks, **parts, "total": sum(parts.values())}


def run_engine_size(
    engine: str, model: Model, cap: int, ranks: list[int], ranks_per_node: int, shrink: bool, as_json: bool
) -> int:
    if shrink and engine != "vllm":
        raise ValueError(f"only vLLM has fault tolerance: leave out --shrink for {engine}")
    sizes = [engine_sizes(engine, model, cap, each, ranks_per_node, shrink) for each in ranks]
    if as_json:
        settings = {"engine": engine, "cap": cap, "ranks_per_node": ranks_per_node, "shrink": shrink}
        print(json.dumps({**model._asdict(), **settings, "bytes": sizes}, indent=2))
        return 0
    print(f"MiB per rank in {engine} for {model}, a decode cap of {cap}, and {ranks_per_node} ranks per node")
    rows: list[Any] = [[each["ranks"], *map(mebibytes, list(each.values())[1:])] for each in sizes]
    print(format_table([list(sizes[0]), *rows]))
    return 0
