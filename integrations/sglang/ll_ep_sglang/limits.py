"""The cap on a rank's tokens in a low-latency call, which follows the server's limits on a batch."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import (
    declare_resolution,
    max_prefill_buffer_tokens,
    max_speculative_num_draft_tokens,
)
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase

from .patches import CHOSEN_CAP

logger = logging.getLogger("ll_ep")

Step = Callable[[Any], None]

LEAST_CAP = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
MOST_IN_VARIABLE = 1024  # SGLang's dispatcher asserts it.
MOST_CAP = 65536
CAP_MULTIPLE = 128  # So that an expert's rows end where a tile of the masked GEMM does.


def start() -> None:
    if not 1 <= (cap := getattr(envs, LEAST_CAP).get()) <= MOST_IN_VARIABLE:
        raise _refusal(f"{LEAST_CAP}={cap}", f"set it from 1 to {MOST_IN_VARIABLE}, or unset it")
    os.environ[CHOSEN_CAP] = str(cap)


def stop() -> None:
    os.environ.pop(CHOSEN_CAP, None)


def is_active() -> bool:
    return CHOSEN_CAP in os.environ


def chosen_cap() -> int:
    return int(os.environ[CHOSEN_CAP])


def default_to_batches_that_fit(server_args: Any, step: Step) -> None:
    """SGLang's own defaults would take a cap in the thousands, and the experts' rows grow with it."""
    options, defaults = resolving_view(server_args), {}
    if is_active() and options.deepep_mode != "normal":
        # SGLang turns auto into low_latency for this runner, but only in a later step.
        prefills = options.deepep_mode == "low_latency" or options.moe_runner_backend == "flashinfer_cutedsl"
        if options.chunked_prefill_size is None and prefills:
            defaults["chunked_prefill_size"] = chosen_cap() * options.tp_size
        # Speculative decoding has a small default of its own, which is chosen later.
        if options.max_running_requests is None and not options.speculative_algorithm:
            defaults["max_running_requests"] = chosen_cap() * options.attn_dp_size
    if defaults:
        logger.info("ll_ep sets %s. Pass larger ones, and its buffer grows to fit", defaults)
        declare_resolution(server_args, "ll_ep", **defaults)
    step(server_args)


def fit_cap(server_args: Any) -> None:
    options = resolving_view(server_args)
    if options.deepep_mode == "normal":
        return
    prefills, decodes = (options.disaggregation_mode != other for other in ("decode", "prefill"))
    is_low_latency = options.deepep_mode == "low_latency"
    batch = max(
        _largest_prefill(server_args) if prefills and is_low_latency else 0,
        _largest_decode(server_args) if decodes else 0,
    )
    # The ranks of one attention group share its batch out before they dispatch.
    sharers = options.tp_size // options.attn_dp_size
    if (tokens := math.ceil(batch / sharers)) > MOST_CAP:
        remedy = "pass a smaller --max-running-requests or --chunked-prefill-size"
        raise _refusal(f"batches of {tokens} tokens a rank, as {MOST_CAP} fit", remedy)
    if tokens > chosen_cap():
        os.environ[CHOSEN_CAP] = str(math.ceil(tokens / CAP_MULTIPLE) * CAP_MULTIPLE)
    # Only a breakable graph steps out to normal mode. The others capture low-latency calls.
    if prefills and (is_low_latency or options.cuda_graph_config.prefill.backend != Backend.BREAKABLE):
        _drop_prefill_graphs_above(server_args, chosen_cap() * sharers)


def _largest_prefill(server_args: Any) -> int:
    if resolving_view(server_args).chunked_prefill_size <= 0:
        remedy = "pass a --chunked-prefill-size, or leave out --deepep-mode low_latency"
        raise _refusal("prefill that is not chunked with low-latency calls", remedy)
    return int(max_prefill_buffer_tokens(server_args))


def _largest_decode(server_args: Any) -> int:
    options = resolving_view(server_args)
    if options.max_running_requests is None:
        raise _refusal("decode batches of any size", "pass --max-running-requests")
    tokens_each = (options.speculative_algorithm and max_speculative_num_draft_tokens(server_args)) or 1
    return int(math.ceil(options.max_running_requests / options.attn_dp_size) * tokens_each)


def _drop_prefill_graphs_above(server_args: Any, limit: int) -> None:
    """With deepep, SGLang captures sizes beyond the chunk's, which no batch can have."""
    graphs = resolving_view(server_args).cuda_graph_config
    sizes = graphs.prefill.bs or []
    if (fitting := [size for size in sizes if size <= limit]) != list(sizes):
        smaller = with_phase(graphs, Phase.PREFILL, bs=fitting, max_bs=max(fitting, default=limit))
        declare_resolution(server_args, "ll_ep", cuda_graph_config=smaller)


def _refusal(what: str, remedy: str) -> ValueError:
    return ValueError(f"--ep-backend ll_ep cannot serve {what}: {remedy}")
