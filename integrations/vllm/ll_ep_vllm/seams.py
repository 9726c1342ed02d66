"""Every name in vLLM that the plugin replaces, and the ways to replace one."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .options import refuse

SUPPORTED_VERSIONS = "0.34, 0.35 or 0.36"

_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
_COMMUNICATORS = "vllm.distributed.device_communicators"
_MOE = "vllm.model_executor.layers.fused_moe"
_OUTPUTS = "vllm.v1.worker.gpu.async_utils"

ADD_ARGUMENTS = f"{_ARGUMENTS}.add_cli_args"
READ_ARGUMENTS = f"{_ARGUMENTS}.from_cli_args"
CREATE_CONFIG = f"{_ARGUMENTS}.create_engine_config"
SMALL_STEPS = "vllm.config.parallel:ParallelConfig.use_batched_dp_moe"
COMMUNICATOR = f"{_COMMUNICATORS}.base_device_communicator:DeviceCommunicatorBase.__init__"
# The CPU's communicator takes the second whatever the backend is.
MANAGERS = (
    f"{_COMMUNICATORS}.all2all:DeepEPLLAll2AllManager",
    f"{_COMMUNICATORS}.all2all:AgRsAll2AllManager",
)
USES_DEEPEP = f"{_MOE}.config:FusedMoEParallelConfig.use_deepep_ll_kernels"
LAYOUT = f"{_MOE}.config:FusedMoEConfig.activation_format"
FP8_KERNELS = f"{_MOE}.oracle.fp8:_get_priority_backends"
MAKER = f"{_MOE}.all2all_utils:maybe_make_prepare_finalize"
KERNEL = f"{_MOE}.modular_kernel:FusedMoEKernel.__init__"
OUTPUTS = (f"{_OUTPUTS}:AsyncOutput.get_output", f"{_OUTPUTS}:AsyncPoolingOutput.get_output")
ENGINE_DEAD = "vllm.v1.engine.exceptions:EngineDeadError.__init__"
LORA_CHECK = "vllm.lora.layers.fused_moe:FusedMoEWithLoRA._ep_check"
REGISTRY = "vllm.v1.metrics.prometheus:get_prometheus_registry"
IDLE_STEP = "vllm.v1.worker.gpu_worker:Worker.execute_dummy_batch"

OF_THE_FLAG = (ADD_ARGUMENTS, READ_ARGUMENTS, CREATE_CONFIG)
OF_A_LAYER = (USES_DEEPEP, LAYOUT, FP8_KERNELS, MAKER, KERNEL, LORA_CHECK)
OF_FAULTS = (*OUTPUTS, IDLE_STEP, ENGINE_DEAD)
ALL = (*OF_THE_FLAG, SMALL_STEPS, COMMUNICATOR, *MANAGERS, *OF_A_LAYER, *OF_FAULTS, REGISTRY)
MISSING = (ImportError, AttributeError)


def require(seams: tuple[str, ...] = ALL) -> None:
    for seam in seams:
        try:
            pkgutil.resolve_name(seam)
        except MISSING as error:
            problem = f"needs {seam}, which this vLLM lacks ({error})"
            raise refuse(problem, f"install vLLM {SUPPORTED_VERSIONS}") from error


def replace(seam: str, value: Any) -> None:
    module, _, path = seam.partition(":")
    owner, _, name = path.rpartition(".")
    setattr(pkgutil.resolve_name(f"{module}:{owner}"), name, value)


@contextlib.contextmanager
def replaced(seam: str, value: Any) -> Iterator[None]:
    original = pkgutil.resolve_name(seam)
    replace(seam, value)
    try:
        yield
    finally:
        replace(seam, original)


def wrap(seam: str, wrapper: Callable[..., Any], as_method: Callable[[Any], Any] = lambda each: each) -> None:
    """`wrapper` gets the original function, and then the call's arguments."""
    original = pkgutil.resolve_name(seam)
    original = getattr(original, "__func__", original)
    replace(
        seam, as_method(functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))
    )


def wrap_everywhere(seam: str, wrapper: Callable[..., Any]) -> None:
    """For a function that other modules have imported by name."""
    name, original = seam.partition(":")[2], pkgutil.resolve_name(seam)
    wrap(seam, wrapper)
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, pkgutil.resolve_name(seam))
