"""Has SGLang take its DeepEP path, or else says why ll_ep is idle and leaves the command as it is.

Each public function wraps a step of SGLang's own resolution of its arguments.
"""

from __future__ import annotations

import logging
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs
from sglang.srt.utils import get_device_sm

from . import limits
from .limits import Step

logger = logging.getLogger("ll_ep")

HOPPER = 90
# The starts of the names of SGLang's models that have a DeepEP path. Another would sum its ranks' results
# twice, or fail.
FAMILIES = (
    *(
        "bailingmoefor",
        "bailingmoev2for",
        "bailingmoev3",
        "deepseekv2",
        "deepseekv3",
        "deepseekv4",
        "ernie55",
    ),
    *("exaonemoe", "glm4moe", "glm4vmoe", "glm5next", "glmmoedsa", "kimik2", "kimik3", "llada2moe"),
    *("longcatflash", "mimov2", "minimaxm2", "minimaxm3", "nemotronh", "qwen2moe", "qwen35moe", "qwen3moe"),
    *("qwen3next", "qwen3vlmoe", "sdarmoe", "step3p5"),
)
# By the checkpoint's quantisation: the expert kernels that read DeepEP's layouts.
RUNNERS = {
    None: ("deep_gemm",),
    "fp8": ("auto", "deep_gemm"),
    "w4afp8": ("auto", "cutlass"),
    "mxfp4": ("deep_gemm",),
    "modelopt_fp4": ("flashinfer_cutedsl",),
    "modelopt_mixed": ("flashinfer_cutedsl",),
}
RUNNER_OF_ANY = "humming"
FUSED = ("megamoe", "flashinfer_megamoe")
EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")


def present_as_deepep(server_args: Any, step: Step) -> None:
    options = resolving_view(server_args)
    named = options.moe_a2a_backend
    obstacle = _obstacle_in_options(options)
    if not obstacle and named != "deepep":  # Whoever names it has seen SGLang run the model that way.
        obstacle = _obstacle_in_model(options, model_config_of(server_args))
    if obstacle:
        _stand_aside(obstacle)
    else:
        limits.start()
        if named != "deepep":
            _take_over(server_args)
    step(server_args)


def confirm(server_args: Any, step: Step) -> None:
    step(server_args)
    if not limits.is_active():
        return
    if (chosen := resolving_view(server_args).moe_a2a_backend) == "deepep":
        limits.fit_cap(server_args)
    else:
        _stand_aside(f"SGLang chooses --moe-a2a-backend {chosen} for this model and these options")


def _stand_aside(obstacle: str) -> None:
    logger.warning("ll_ep is idle: %s", obstacle)
    limits.stop()


def _take_over(server_args: Any) -> None:
    options, quantisation = resolving_view(server_args), model_config_of(server_args).quantization
    if (named := options.moe_a2a_backend) not in (None, "none"):
        fused = ", which is one kernel for the whole layer. This may be slower" * (named in FUSED)
        logger.warning("--ep-backend ll_ep takes the place of --moe-a2a-backend %s%s", named, fused)
    runner = _runner_for(options, quantisation)
    changes = {
        "moe_a2a_backend": "deepep",
        "moe_runner_backend": runner,
        "flashinfer_a2a_dispatch_type": None,
    }
    declare_resolution(
        server_args, "ll_ep", **{name: new for name, new in changes.items() if getattr(options, name) != new}
    )


def _runner_for(options: Any, quantisation: str | None) -> str:
    runner = "auto" if options.moe_runner_backend in FUSED else options.moe_runner_backend
    # For BF16, SGLang would choose Triton's kernel even with DeepEP, and then fail in the first step.
    return "deep_gemm" if runner == "auto" and quantisation is None else runner


def _obstacle_in_options(options: Any) -> str:
    if options.tp_size < 2:
        return "it moves tokens between ranks, and this server has one. To use it, pass --tp-size 2 or more"
    if options.elastic_ep_backend:
        return "its ranks are fixed. To use it, leave out --elastic-ep-backend"
    if options.use_ray:
        return "SGLang loads no plugins in Ray's actors. To use it, leave out --use-ray"
    return ""


def _obstacle_in_model(options: Any, model: Any) -> str:
    architecture, text = model.hf_config.architectures[0], model.hf_text_config
    names = [name.lower().replace("_", "") for name in (architecture, text.model_type)]
    if not any(name.startswith(FAMILIES) for name in names):
        return f"it knows no DeepEP path for {architecture}. If SGLang has one, add --moe-a2a-backend deepep"
    if options.enable_lora or options.lora_paths:
        return "SGLang sends no LoRA adapters to experts. If yours need none, add --moe-a2a-backend deepep"
    if options.moe_dp_size > 1:
        return "it spreads the experts over all ranks. To use it, leave out --moe-dp-size"
    experts = next(filter(None, (getattr(text, name, 0) for name in EXPERT_COUNTS)), 0)
    if missing := -(experts + options.ep_num_redundant_experts) % options.tp_size:
        spare = options.ep_num_redundant_experts + missing
        return (
            f"SGLang needs as many experts on each rank. To use it, pass --ep-num-redundant-experts {spare}"
        )
    if model.dtype != torch.bfloat16:
        return f"SGLang's DeepEP path has no kernels for {model.dtype}. To use it, pass --dtype bfloat16"
    if options.device != "cuda" or 0 < get_device_sm() < HOPPER or not envs.SGLANG_ENABLE_JIT_DEEPGEMM.get():
        return "SGLang's DeepEP path needs DeepGEMM, and so SGLANG_ENABLE_JIT_DEEPGEMM and sm_90 or later"
    runners, runner = RUNNERS.get(model.quantization, ()), _runner_for(options, model.quantization)
    if runner not in (*runners, RUNNER_OF_ANY):
        return (
            f"SGLang's DeepEP path has no {runner} kernel for {model.quantization or 'BF16'} weights. "
            f"To use it, pass --moe-runner-backend {(*runners, RUNNER_OF_ANY)[0]}"
        )
    return ""
