"""`ll-ep size`: the GPU memory that each rank needs, beside DeepEP's."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from ..comm.nvshmem.footprint import estimated_bytes
from ..common.addresses import align
from ..common.formats import VALUES_PER_SCALE, Format
from ..common.shape import MAX_TOPK, Shape
from ..low_latency.layout import BufferLayout
from .models import Model
from .table import format_table, mebibytes

COLUMNS = {
    "ll_ep": ("ll_ep", "buffer"),
    "ll_ep_any_topk": ("without", "num_topk"),
    "nvshmem": ("NVSHMEM's", "own"),
    "deep_ep": ("DeepEP", "buffer"),
    "expert_major_outputs": ("expert-major", "outputs"),
    "token_major_outputs": ("token-major", "outputs"),
}


def deep_ep_bytes(shape: Shape) -> int | None:
    """Its size hint: two halves, each with flags, and a row per expert and token to send and to receive."""
    if shape.experts % shape.ranks:
        return None
    groups = shape.hidden // VALUES_PER_SCALE
    dispatch_row, combine_row = 16 + 2 * shape.hidden, 4 * groups + 2 * shape.hidden
    sent = shape.cap * max(dispatch_row, shape.experts * combine_row)
    received = shape.cap * shape.experts * max(dispatch_row, combine_row)
    return align(2 * (sent + received + align(4 * shape.experts)) + 1)


def sizes_at(model: Model, cap: int, ranks: int, ranks_per_node: int, shrink: bool) -> dict[str, Any]:
    shape = Shape.checked(cap, model.hidden, ranks, model.experts, model.topk, Format.BF16)
    fp8 = replace(shape, format=Format.FP8)

    def buffer_bytes(topk: int) -> int:
        plain = BufferLayout.holding(replace(shape, topk=topk), shrink)
        return plain.for_kernels(shrink, ranks > ranks_per_node).nbytes

    return {
        "ranks": ranks,
        "ll_ep": buffer_bytes(model.topk),
        "ll_ep_any_topk": buffer_bytes(MAX_TOPK),
        "nvshmem": estimated_bytes(ranks) * (ranks > ranks_per_node),
        "deep_ep": deep_ep_bytes(shape),
        "expert_major_outputs": shape.local_experts(0)
        * shape.expert_rows
        * (fp8.value_bytes + 4 * fp8.scale_words),
        "token_major_outputs": shape.expert_rows * (shape.value_bytes + (8 + 4) * model.topk),
    }


def run_size(
    model: Model, cap: int, ranks: list[int], ranks_per_node: int, shrink: bool, as_json: bool
) -> int:
    sizes = [sizes_at(model, cap, each, ranks_per_node, shrink) for each in ranks]
    if as_json:
        settings = {"cap": cap, "ranks_per_node": ranks_per_node, "shrink": shrink}
        print(json.dumps({**model._asdict(), **settings, "bytes": sizes}, indent=2))
        return 0
    rows: list[Any] = list(zip(("", "ranks"), *COLUMNS.values(), ("DeepEP", "/ ll_ep"), strict=True))
    for each in sizes:
        ratio = "-" if each["deep_ep"] is None else f"{each['deep_ep'] / each['ll_ep']:.1f}x"
        rows.append([each["ranks"], *(mebibytes(each[key]) for key in COLUMNS), ratio])
    print(f"MiB per rank for {model}, at most {cap} tokens per rank, and {ranks_per_node} ranks per node")
    print(format_table(rows))
    print("Outputs are what one dispatch returns. The expert-major ones, in FP8, are as large in DeepEP.")
    if any(each["deep_ep"] is None for each in sizes):
        print("-: DeepEP needs experts that divide by the ranks.")
    return 0
