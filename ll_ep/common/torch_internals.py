"""The private names of torch that ll_ep uses. Each has no public form, or one that is slower."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch._guards import CompileContext
from torch._library.effects import EffectType

Function = TypeVar("Function", bound=Callable[..., Any])

# torch.compiler.disable, without the seconds that it takes to import Dynamo.
outside_the_graph = torch._disable_dynamo

# What Inductor's code allocates with. It skips torch's dispatcher, which is most of an allocation's time.
empty_on_current_device: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def never_traced(function: Function) -> Function:
    """Dynamo breaks its graph here, and enters nothing below. An eager call does not import Dynamo."""
    untraced = outside_the_graph(function)

    def call(*arguments: Any, **options: Any) -> Any:
        return (untraced if torch.compiler.is_dynamo_compiling() else function)(*arguments, **options)

    # Dynamo limits the compilations of each code object, so wrappers must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))


def graph_being_traced() -> str:
    return str(CompileContext.current_compile_id())


# What torch.compiler.assume_constant_result does, again without importing Dynamo.
vars(graph_being_traced)["_dynamo_marked_constant"] = True


def keep_in_order(op: Any) -> None:
    """torch.compile then neither drops nor reorders this custom op's calls."""
    op.register_effect(EffectType.ORDERED)
    torch.fx.node.has_side_effect(op._opoverload)


def gloo_options(timeout: timedelta, hostname: str) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._timeout, options._devices = timeout, [dist.ProcessGroupGloo.create_device(hostname=hostname)]
    return options


def nccl_options(timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def current_stream_handle(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def write_count(tensor: torch.Tensor) -> int:
    """Grows with each in-place operation on `tensor` or on a view of it."""
    return tensor._version


def uninitialised(
    device: torch.device, size: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """Unlike torch.empty, it launches no kernel in deterministic mode."""
    if torch._C._cuda_getDevice() == device.index:
        return empty_on_current_device(size, strides, dtype)
    with torch.cuda.device(device):
        return empty_on_current_device(size, strides, dtype)
