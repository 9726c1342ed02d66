"""When each change to vLLM is made: a few as the plugin loads, the rest in a worker that has selected it."""

from __future__ import annotations

import argparse
import contextlib
import functools
from typing import Any

from . import seams
from .configuration import create_config
from .options import BACKEND, NAME, Options, plain


@functools.cache
def offer_backend() -> None:
    # A vLLM that lacks one of these must still start. Selecting ll_ep then fails in seams.require().
    patches: tuple[tuple[Any, ...], ...] = (
        (seams.ADD_ARGUMENTS, _add_flag, staticmethod),
        (seams.READ_ARGUMENTS, _read_flag, classmethod),
        (seams.CREATE_CONFIG, create_config),
        (seams.COMMUNICATOR, _make_communicator),
    )
    for patch in patches:
        with contextlib.suppress(*seams.MISSING):
            seams.wrap(*patch)


def _parse_flag(name: str) -> str:
    """Without the other two seams the flag would be parsed, and then silently ignored."""
    try:
        seams.require(seams.OF_THE_FLAG)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return plain(name)


def _add_flag(original: Any, parser: argparse.ArgumentParser) -> Any:
    summary = "Dispatch and combine MoE tokens with ll_ep."
    parser.add_argument("--ep-backend", type=_parse_flag, choices=[NAME], help=summary)
    return original(parser)


def _read_flag(original: Any, cls: type, args: argparse.Namespace) -> Any:
    engine_args = original(cls, args)
    if getattr(args, BACKEND, None):
        # The one field for plugins that reaches the workers.
        engine_args.additional_config = {**engine_args.additional_config, BACKEND: NAME}
    return engine_args


def _make_communicator(original: Any, *args: Any, **kwargs: Any) -> None:
    """The first place in a worker that knows the configuration, and comes before any MoE layer."""
    from vllm.config import get_current_vllm_config_or_none

    if Options.read(getattr(get_current_vllm_config_or_none(), "additional_config", None)):
        _take_over_worker()
    original(*args, **kwargs)


@functools.cache
def _take_over_worker() -> None:
    seams.require()
    from vllm.config import get_current_vllm_config

    from .adapters import allow_adapters
    from .faults import FaultWatch
    from .layer import assemble_layer
    from .layouts import order_fp8_kernels
    from .manager import LlEpAll2AllManager
    from .prepare_finalize import LlEpExpertMajor, make_prepare_finalize

    for seam in seams.MANAGERS:
        seams.replace(seam, LlEpAll2AllManager)
    # Otherwise vLLM pads hidden to one of DeepEP's sizes, and allows only its batched kernels.
    seams.replace(seams.USES_DEEPEP, False)
    if Options.current().layout == "expert":
        seams.replace(seams.LAYOUT, LlEpExpertMajor.activation_format)
    seams.wrap(seams.FP8_KERNELS, order_fp8_kernels)
    seams.wrap_everywhere(seams.MAKER, make_prepare_finalize)
    seams.wrap(seams.KERNEL, assemble_layer)
    seams.wrap(seams.LORA_CHECK, allow_adapters)
    end_step = FaultWatch(get_current_vllm_config().parallel_config).end_step
    for seam in (*seams.OUTPUTS, seams.IDLE_STEP):
        seams.wrap(seam, end_step)
