"""What selecting ll_ep changes in vLLM's configuration, and what it refuses."""

from __future__ import annotations

import pkgutil
from types import SimpleNamespace
from typing import Any

import torch
from vllm import envs
from vllm.config import kernel
from vllm.logger import init_logger

from . import fault_record, metrics, seams
from .options import BACKEND, KEYS, LAYOUT, NAME, TIMEOUT, Options, given_options, plain, refuse

logger = init_logger("vllm.ll_ep")  # vLLM prints only the loggers under its own name.

# vLLM's list of backends is closed, and this name allows full graphs, dual-batch overlap and fault tolerance.
PRESENTED_AS = "deepep_low_latency"
MAX_MICRO_BATCHES = 2


def create_config(vllms_own: Any, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    additional_config = getattr(engine_args, "additional_config", None)
    if Options.read(additional_config) is None:
        if unused := given_options(additional_config).keys() - {BACKEND}:
            logger.warning("%s will do nothing without --ep-backend %s", " and ".join(sorted(unused)), NAME)
        return vllms_own(engine_args, *args, **kwargs)
    if max(engine_args.data_parallel_size, envs.VLLM_DP_SIZE) < 2:
        _stand_aside(engine_args)
        return vllms_own(engine_args, *args, **kwargs)
    seams.require()
    named = engine_args.all2all_backend
    _turn_on(engine_args)

    # vLLM cuts the default step to 256 tokens for DeepEP's name. Let it ask about the user's own backend.
    cuts_steps = pkgutil.resolve_name(seams.SMALL_STEPS).fget
    without_flag = SimpleNamespace(all2all_backend=named, enable_expert_parallel=True, data_parallel_size=2)
    try:
        engine_args.all2all_backend = PRESENTED_AS
        with seams.replaced(seams.SMALL_STEPS, cuts_steps(without_flag)):
            config = vllms_own(engine_args, *args, **kwargs)
    finally:
        engine_args.all2all_backend = named  # The same arguments may be asked for a configuration again.
    _check(config)
    fault_record.start()
    metrics.start()
    return config


def _stand_aside(engine_args: Any) -> None:
    gpus = engine_args.tensor_parallel_size
    logger.warning(
        "ll_ep is idle: it moves tokens between data-parallel ranks, and this server has one. To use it, "
        "pass --data-parallel-size %d%s",
        max(gpus, 2),
        f" in place of --tensor-parallel-size {gpus}" * (gpus > 1),
    )
    options = engine_args.additional_config.items()
    engine_args.additional_config = {key: value for key, value in options if plain(key) not in KEYS}


def _turn_on(engine_args: Any) -> None:
    if engine_args.enable_elastic_ep:
        raise refuse("does not support --enable-elastic-ep", "leave one of them out")
    if engine_args.all2all_backend != type(engine_args).all2all_backend:
        logger.warning(
            "--ep-backend %s takes the place of --all2all-backend %s", NAME, engine_args.all2all_backend
        )
    if fused := {engine_args.moe_backend, engine_args.kernel_config.moe_backend} & kernel.MEGA_MOE_BACKENDS:
        logger.warning(
            "--ep-backend %s takes the place of --moe-backend %s, which is one kernel for the whole layer. "
            "This may be slower",
            NAME,
            min(fused),
        )
        engine_args.moe_backend = engine_args.kernel_config.moe_backend = "auto"
    engine_args.enable_expert_parallel = True
    # From vLLM 0.36 on. It refuses the option under DeepEP's name.
    if (seconds := getattr(engine_args, "all2all_timeout_seconds", None)) is not None:
        if given_options(engine_args.additional_config).get(TIMEOUT, seconds) != seconds:
            raise refuse(f"has both {TIMEOUT} and --all2all-timeout-seconds", "pass only one of them")
        engine_args.additional_config = {**engine_args.additional_config, TIMEOUT: seconds}
        engine_args.all2all_timeout_seconds = None


def _check(config: Any) -> None:
    options, parallel = Options.read(config.additional_config), config.parallel_config
    assert options is not None
    options.timeout_for(parallel)
    if parallel.ubatch_size > MAX_MICRO_BATCHES:
        raise refuse(
            f"overlaps at most {MAX_MICRO_BATCHES} micro-batches", "pass --enable-dbo, not --ubatch-size"
        )
    if config.model_config.dtype not in (torch.bfloat16, torch.float16):
        raise refuse(f"does not send {config.model_config.dtype}", "pass --dtype bfloat16")
    if options.layout == "token" and config.kernel_config.moe_backend == "batched_triton":
        raise refuse(f"cannot feed --moe-backend batched_triton in {LAYOUT} 'token'", "pass only one of them")
