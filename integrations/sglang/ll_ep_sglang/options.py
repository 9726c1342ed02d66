"""Sets the server options that ll_ep needs, and refuses those that it cannot serve.

Each public function wraps a step of SGLang's own resolution of its arguments.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NoReturn

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import (
    declare_resolution,
    max_prefill_buffer_tokens,
    max_speculative_num_draft_tokens,
)
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase

logger = logging.getLogger("ll_ep")

Step = Callable[[Any], None]

CAP = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
MAX_CAP = 1024  # SGLang's dispatcher asserts it.

# The values that work for an option, and why no other does.
ACCEPTED = {
    "moe_a2a_backend": ((None, "deepep"), "ll_ep takes the place of deepep"),
    "deepep_dispatcher_output_dtype": (
        ("auto", "bf16", "fp8", "nvfp4"),
        "ll_ep dispatches bf16, fp8 or nvfp4",
    ),
    "elastic_ep_backend": ((None,), "ll_ep's ranks are fixed"),
    "use_ray": ((False,), "SGLang loads no plugins in Ray's actors"),
}


def present_as_deepep(server_args: Any, step: Step) -> None:
    _check_accepted(resolving_view(server_args))
    if not 1 <= _cap() <= MAX_CAP:
        _refuse(f"{CAP}={_cap()}", f"set it from 1 to {MAX_CAP}")
    declare_resolution(server_args, "ll_ep", moe_a2a_backend="deepep")
    step(server_args)


def default_to_batches_that_fit(server_args: Any, step: Step) -> None:
    options, cap = resolving_view(server_args), _cap()
    defaults = {}
    if options.chunked_prefill_size is None and _prefills_with_low_latency(options):
        defaults["chunked_prefill_size"] = cap * options.tp_size
    # Speculative decoding has a small default of its own, which is chosen later.
    if (
        options.max_running_requests is None
        and not options.speculative_algorithm
        and options.deepep_mode != "normal"
    ):
        defaults["max_running_requests"] = cap * options.attn_dp_size
    if defaults:
        logger.info("ll_ep sets %s, so that every batch fits %s=%d", defaults, CAP, cap)
        declare_resolution(server_args, "ll_ep", **defaults)
    step(server_args)


def check_final_options(server_args: Any, step: Step) -> None:
    step(server_args)
    options = resolving_view(server_args)
    _check_accepted(options)
    if options.moe_a2a_backend != "deepep":
        chosen = f"--moe-a2a-backend {options.moe_a2a_backend}"
        _refuse(f"a model or option for which SGLang chooses {chosen}", "leave out --ep-backend")
    if options.deepep_mode == "normal":
        return

    # The ranks of one attention group share its batch out before they dispatch.
    limit = _cap() * (options.tp_size // options.attn_dp_size)
    if options.disaggregation_mode != "decode":
        if options.deepep_mode == "low_latency":
            _check_prefill(server_args, limit)
        # Only a breakable graph steps out to normal mode. The others capture low-latency calls.
        if (
            options.deepep_mode == "low_latency"
            or options.cuda_graph_config.prefill.backend != Backend.BREAKABLE
        ):
            _drop_prefill_graphs_above(server_args, limit)
    if options.disaggregation_mode != "prefill":
        _check_decode(server_args, limit)


def _prefills_with_low_latency(options: Any) -> bool:
    # SGLang turns auto into low_latency for this runner, but only in a later step.
    return bool(options.deepep_mode == "low_latency" or options.moe_runner_backend == "flashinfer_cutedsl")


def _check_accepted(options: Any) -> None:
    for name, (accepted, reason) in ACCEPTED.items():
        if (value := getattr(options, name)) not in accepted:
            flag = f"--{name.replace('_', '-')}"
            _refuse(flag if value is True else f"{flag} {value}", f"leave that out, since {reason}")


def _check_prefill(server_args: Any, limit: int) -> None:
    options = resolving_view(server_args)
    remedy = f"pass a --chunked-prefill-size from 1 to {limit * options.attn_dp_size}"
    if options.chunked_prefill_size <= 0:
        _refuse(
            "prefill that is not chunked", f"{remedy}, or leave out --ep-backend if the model forbids that"
        )
    if (tokens := max_prefill_buffer_tokens(server_args)) > limit:
        if options.enable_dynamic_chunking:
            remedy += " and leave out --enable-dynamic-chunking"
        _refuse(f"prefill chunks of {tokens} tokens, as {limit} fit", f"{remedy}, or raise {CAP}")


def _drop_prefill_graphs_above(server_args: Any, limit: int) -> None:
    """With deepep, SGLang captures sizes beyond the chunk's, which no batch can have."""
    graphs = resolving_view(server_args).cuda_graph_config
    sizes = graphs.prefill.bs or []
    if (fitting := [size for size in sizes if size <= limit]) != list(sizes):
        smaller = with_phase(graphs, Phase.PREFILL, bs=fitting, max_bs=max(fitting, default=limit))
        declare_resolution(server_args, "ll_ep", cuda_graph_config=smaller)


def _check_decode(server_args: Any, limit: int) -> None:
    options = resolving_view(server_args)
    tokens_each = (options.speculative_algorithm and max_speculative_num_draft_tokens(server_args)) or 1
    most, requests = limit // tokens_each * options.attn_dp_size, options.max_running_requests
    if requests is None or requests > most:
        _refuse(
            f"decode batches of {requests or 'unlimited'} requests, as {most} fit",
            f"pass --max-running-requests {most} or fewer, or raise {CAP}",
        )


def _cap() -> int:
    return int(getattr(envs, CAP).get())


def _refuse(what: str, remedy: str) -> NoReturn:
    raise ValueError(f"--ep-backend ll_ep cannot serve {what}: {remedy}")
