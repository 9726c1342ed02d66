"""Every change that is made to SGLang. Until ll_ep is selected, the flag is the only one."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

SUPPORTED_VERSIONS = "0.5.22, 0.5.23 and 1.0.1"
FLAG = "--ep-backend"
# SGLang's arguments are a closed record, so its subprocesses learn of the choice from the environment.
SELECTED = "LL_EP_SGLANG"
CHOSEN_CAP = "LL_EP_SGLANG_CAP"  # It is set unless ll_ep is idle.

DEEPEP = "sglang.srt.layers.moe.token_dispatcher.deepep"
RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
STREAMER = "sglang.srt.managers.scheduler_components.output_streamer:SchedulerOutputStreamer"
PREFILL = "sglang.srt.disaggregation.prefill:SchedulerDisaggregationPrefillMixin"


def register() -> None:
    """Add the flag, and use ll_ep if it has been selected. SGLang calls this once in each process."""
    _follow(resolve_name("sglang.srt.server_args:ServerArgs"), "add_cli_args", _add_flag, static=True)
    if os.environ.get(SELECTED) == "1":
        _select()


class _SelectAction(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        _select()
        setattr(namespace, self.dest, values)


def _add_flag(parser: argparse.ArgumentParser) -> None:
    summary = "Carry expert-parallel traffic with ll_ep, in place of DeepEP."
    if (
        FLAG not in parser._option_string_actions
    ):  # A clash would stop the engine for those who never chose it.
        parser.add_argument(FLAG, choices=["ll_ep"], action=_SelectAction, help=summary)


@contextmanager
def _supported_engine() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, ValueError) as error:
        # SGLang would only log an Exception from a plugin, and then serve without ll_ep.
        raise SystemExit(
            f"{FLAG} ll_ep supports SGLang {SUPPORTED_VERSIONS}, and cannot attach to this install of "
            f"{version('sglang')} ({error}): install a supported version, or leave out {FLAG} and {SELECTED}"
        ) from error


@functools.cache
@_supported_engine()
def _select() -> None:
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    from . import limits, selection

    def finish_options(server_args: Any, step: limits.Step) -> None:
        selection.confirm(server_args, step)
        if limits.is_active():
            _swap_buffer()  # So that a missing seam stops the launcher, before it starts any scheduler.

    def configure_process(*_arguments: object, role: str | None = None, **_keywords: object) -> None:
        # Others, such as the detokenizer, must not import the GPU's code.
        if role == "scheduler" and limits.is_active():
            _swap_buffer()

    # The first step at which the model's configuration can be read.
    register_resolution_hook("handle_pd_disaggregation")(selection.present_as_deepep)
    register_resolution_hook("handle_gpu_memory_settings")(limits.default_to_batches_that_fit)
    register_resolution_hook("validate_deepep_v2_dispatch_token_budget")(finish_options)
    _precede(resolve_name("sglang.srt.runtime_context"), "_configure_context", configure_process)
    os.environ[SELECTED] = "1"


@functools.cache
@_supported_engine()
def _swap_buffer() -> None:
    from ll_ep import Buffer, Config

    from . import buffer, dispatcher

    deepep = resolve_name(DEEPEP)
    deepep.Buffer, deepep.Config = Buffer, Config  # It has no such names where DeepEP is not installed.
    _replace(deepep, "use_deepep", True)
    _replace(deepep.DeepEPBuffer, "get_deepep_buffer", staticmethod(buffer.shared_buffer))
    _follow(deepep._DeepEPDispatcherImplBase, "__init__", buffer.note_layer)
    _follow(deepep._DeepEPDispatcherImplBase, "_validate_and_adjust_dtype", dispatcher.check_formats)
    _replace(deepep, "_DeepEPDispatcherImplLowLatency", dispatcher.LowLatencyDispatcher)
    for name, step in (("dispatch", dispatcher.dispatch), ("combine", dispatcher.combine)):
        _surround(deepep.DeepEPDispatcher, name, step)

    # A replayed graph calls nothing that could raise. All but the first check come once a step's
    # results are on the host, so that a failed step's tokens reach neither a client nor a decode server.
    _follow(resolve_name(RUNNER), "forward", buffer.end_forward)
    prefill = resolve_name(PREFILL)
    send = "send_kv" if hasattr(prefill, "send_kv") else "send_kv_chunk"  # Its name before SGLang 1.0.
    _precede(prefill, send, buffer.raise_faults)
    _precede(prefill, f"_{send}", buffer.raise_faults)  # A pipeline's early sends.
    _precede(resolve_name(STREAMER), "_stream_output_generation", buffer.raise_faults)
    _precede(resolve_name(STREAMER), "_stream_output_embedding", buffer.raise_faults)


def _replace(owner: Any, name: str, value: Any) -> None:
    getattr(owner, name)  # A seam that has gone must fail, not be created.
    setattr(owner, name, value)


def _surround(owner: Any, name: str, step: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *given, **named: step(original, *given, **named)))


def _precede(owner: Any, name: str, step: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def preceded(*arguments: Any, **keywords: Any) -> Any:
        step(*arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, preceded)


def _follow(owner: Any, name: str, step: Callable[..., None], static: bool = False) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def followed(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        step(*arguments, **keywords)
        return result

    setattr(owner, name, staticmethod(followed) if static else followed)
