"""What selecting ll_ep turns on in vLLM's configuration, and what it refuses."""

from __future__ import annotations

import math
from typing import Any

import torch

KEY, NAME = "ep_backend", "ll_ep"
# vLLM's list of backends is closed, and this name allows full graphs and dual-batch overlap.
PRESENTED_AS = "deepep_low_latency"
MAX_MICRO_BATCHES = 2
LAYOUT_KEY, LAYOUTS = "ep_layout", ("auto", "expert")
TIMEOUT_KEY, TIMEOUT_S = "ep_timeout_s", 300.0
TOLERANT_TIMEOUT_S = 60.0  # vLLM gives a worker 120 s to tell its masks, and that waits for the GPU.


def is_selected(additional_config: object) -> bool:
    return isinstance(additional_config, dict) and additional_config.get(KEY) == NAME


def wants_batched_kernels(additional_config: dict[str, Any]) -> bool:
    return additional_config.get(LAYOUT_KEY) == "expert"


def refuse(problem: str, remedy: str) -> ValueError:
    return ValueError(f"--ep-backend {NAME} {problem}: {remedy}")


def timeout_s(additional_config: dict[str, Any], tolerates_faults: bool) -> float:
    seconds = additional_config.get(TIMEOUT_KEY, TOLERANT_TIMEOUT_S if tolerates_faults else TIMEOUT_S)
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise refuse(f"cannot take {TIMEOUT_KEY} {seconds!r}", "pass a positive number of seconds")
    return seconds


def turn_on(engine_args: Any) -> None:
    if engine_args.all2all_backend not in ("auto", PRESENTED_AS):
        raise refuse(f"replaces --all2all-backend {engine_args.all2all_backend}", "pass only one of them")
    for option in ("enable_elastic_ep", "enable_lora"):
        if getattr(engine_args, option):
            raise refuse(f"does not support --{option.replace('_', '-')}", "leave one of them out")
    if (layout := engine_args.additional_config.get(LAYOUT_KEY, "auto")) not in LAYOUTS:
        raise refuse(f"has no {LAYOUT_KEY} {layout!r}", f"pass one of {LAYOUTS}")
    timeout_s(engine_args.additional_config, engine_args.enable_fault_tolerance)
    engine_args.enable_expert_parallel = True
    engine_args.all2all_backend = PRESENTED_AS


def check_config(config: Any) -> None:
    parallel = config.parallel_config
    if parallel.data_parallel_size < 2:
        raise refuse("moves tokens between data-parallel ranks", "pass --data-parallel-size 2 or more")
    if parallel.ubatch_size > MAX_MICRO_BATCHES:
        raise refuse(
            f"overlaps at most {MAX_MICRO_BATCHES} micro-batches", "pass --enable-dbo, not --ubatch-size"
        )
    if config.model_config.dtype not in (torch.bfloat16, torch.float16):
        raise refuse(f"does not send {config.model_config.dtype}", "pass --dtype bfloat16")
