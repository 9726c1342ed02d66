"""Every change that the plugin makes to vLLM."""

from __future__ import annotations

import argparse
import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from . import options

SUPPORTED_VERSIONS = "0.35"
ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
COMMUNICATORS = "vllm.distributed.device_communicators"
MOE = "vllm.model_executor.layers.fused_moe"

ADD_ARGUMENTS = f"{ARGUMENTS}.add_cli_args"
READ_ARGUMENTS = f"{ARGUMENTS}.from_cli_args"
CREATE_CONFIG = f"{ARGUMENTS}.create_engine_config"
COMMUNICATOR = f"{COMMUNICATORS}.base_device_communicator:DeviceCommunicatorBase.__init__"
# The CPU's communicator takes the second whatever the backend is.
MANAGERS = (f"{COMMUNICATORS}.all2all:DeepEPLLAll2AllManager", f"{COMMUNICATORS}.all2all:AgRsAll2AllManager")
USES_DEEPEP = f"{MOE}.config:FusedMoEParallelConfig.use_deepep_ll_kernels"
LAYOUT = f"{MOE}.config:FusedMoEConfig.activation_format"
MAKER = f"{MOE}.all2all_utils:maybe_make_prepare_finalize"
STEP_ENDS = (
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.get_output",
    "vllm.v1.worker.gpu_worker:Worker.execute_dummy_batch",
)
FLAG_SEAMS = (ADD_ARGUMENTS, READ_ARGUMENTS, CREATE_CONFIG)
SEAMS = (*FLAG_SEAMS, COMMUNICATOR, *MANAGERS, USES_DEEPEP, LAYOUT, MAKER, *STEP_ENDS)
MISSING = (ImportError, AttributeError)


def replace(seam: str, value: Any) -> None:
    module, _, path = seam.partition(":")
    owner, _, name = path.rpartition(".")
    setattr(pkgutil.resolve_name(f"{module}:{owner}"), name, value)


def wrap(seam: str, wrapper: Callable[..., Any], as_method: Callable[[Any], Any] = lambda each: each) -> None:
    """`wrapper` gets the original function, and then the call's arguments."""
    original = pkgutil.resolve_name(seam)
    original = getattr(original, "__func__", original)
    replace(
        seam, as_method(functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))
    )


@functools.cache
def offer_backend() -> None:
    # A vLLM that lacks one of these must still start. Selecting ll_ep then fails in require_seams().
    patches: tuple[tuple[Any, ...], ...] = (
        (ADD_ARGUMENTS, _add_flag, staticmethod),
        (READ_ARGUMENTS, _read_flag, classmethod),
        (CREATE_CONFIG, _create_config),
        (COMMUNICATOR, _make_communicator),
    )
    for patch in patches:
        with contextlib.suppress(*MISSING):
            wrap(*patch)


def require_seams(seams: tuple[str, ...] = SEAMS) -> None:
    for seam in seams:
        try:
            pkgutil.resolve_name(seam)
        except MISSING as error:
            problem = f"needs {seam}, which this vLLM lacks ({error})"
            raise options.refuse(problem, f"install vLLM {SUPPORTED_VERSIONS}") from error


def _parse_flag(name: str) -> str:
    """Without the other two seams the flag would be parsed, and then silently ignored."""
    try:
        require_seams(FLAG_SEAMS)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return name


def _add_flag(original: Any, parser: argparse.ArgumentParser) -> Any:
    parser.add_argument(
        "--ep-backend",
        type=_parse_flag,
        choices=[options.NAME],
        help="Dispatch and combine MoE tokens with ll_ep.",
    )
    return original(parser)


def _read_flag(original: Any, cls: type, args: argparse.Namespace) -> Any:
    engine_args = original(cls, args)
    if getattr(args, options.KEY, None):
        # The one field for plugins that reaches the workers.
        engine_args.additional_config = {**engine_args.additional_config, options.KEY: options.NAME}
    return engine_args


def _create_config(original: Any, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    if not options.is_selected(getattr(engine_args, "additional_config", None)):
        return original(engine_args, *args, **kwargs)
    require_seams()
    options.turn_on(engine_args)
    config = original(engine_args, *args, **kwargs)
    options.check_config(config)
    return config


def _make_communicator(original: Any, *args: Any, **kwargs: Any) -> None:
    """The first place in a worker that knows the configuration, and comes before any MoE layer."""
    from vllm.config import get_current_vllm_config_or_none

    additional_config = getattr(get_current_vllm_config_or_none(), "additional_config", {})
    if options.is_selected(additional_config):
        require_seams()
        _take_over_worker(options.wants_batched_kernels(additional_config))
    original(*args, **kwargs)


@functools.cache
def _take_over_worker(batched: bool) -> None:
    from .manager import LlEpAll2AllManager
    from .prepare_finalize import LlEpExpertMajor, make_prepare_finalize

    for seam in MANAGERS:
        replace(seam, LlEpAll2AllManager)
    # Otherwise vLLM pads hidden to one of DeepEP's sizes, and allows only its batched kernels.
    replace(USES_DEEPEP, False)
    if batched:
        replace(LAYOUT, LlEpExpertMajor.activation_format)

    name, theirs = MAKER.partition(":")[2], pkgutil.resolve_name(MAKER)
    wrap(MAKER, make_prepare_finalize)
    for module in list(sys.modules.values()):  # Those that have imported it by name.
        if getattr(module, "__dict__", {}).get(name) is theirs:
            setattr(module, name, pkgutil.resolve_name(MAKER))

    def end_step(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        LlEpAll2AllManager.check_all()
        return result

    for seam in STEP_ENDS:
        wrap(seam, end_step)
