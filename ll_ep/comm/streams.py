"""The order of a buffer's work on CUDA streams."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch

from ..common.torch_internals import current_stream_handle

Result = TypeVar("Result")

MOMENTS = count()  # Orders EventHandles and calls, as the host made them.


class EventOverlap:
    """The end of a call made with `async_finish=True`. For any other call, waiting on it does nothing.

    As a context manager, it waits when the block ends.
    """

    _recorded: tuple[torch.cuda.Stream, int] | None = None  # The stream and moment of an EventHandle.
    event: torch.cuda.Event | None = None
    extra_tensors: tuple[torch.Tensor, ...] | None = None
    hook_after_wait: Callable[[], Any] | None = None
    _releases = False

    def __init__(
        self,
        event: torch.cuda.Event | EventOverlap | None = None,
        extra_tensors: tuple[torch.Tensor, ...] | None = None,
    ) -> None:
        if isinstance(event, EventOverlap):
            self._recorded = event._recorded
            event = event.event
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Make the current stream wait for the call. The host does not wait. Returns the hook's result."""
        if self.event is not None:
            torch.cuda.current_stream(self.event.device).wait_event(self.event)
        if release_handle:
            self.event = self.extra_tensors = None
        hook, self.hook_after_wait = self.hook_after_wait, None
        return hook() if hook else None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        """The next wait calls it."""
        if self.hook_after_wait is not None:
            raise RuntimeError("this event has a hook already: wait for it first")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        """For the wait at the end of a `with` block."""
        self._releases = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait(self._releases)


# As EventOverlap(), which every call returns, in a third of the time.
no_overlap: Callable[[], EventOverlap] = partial(object.__new__, EventOverlap)


class EventHandle(EventOverlap):
    """This point of the current stream. Before CUDA is in use there is nothing to wait for."""

    def __init__(self) -> None:
        super().__init__()
        if torch.cuda.is_initialized():
            stream = torch.cuda.current_stream()
            self._recorded = stream, next(MOMENTS)
            self.event = stream.record_event()


def is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def is_capturing_on(device: torch.device) -> bool:
    """Whether that device's current stream is being captured, whichever device is current."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class StreamOrder:
    """Runs a buffer's kernels in the order of the calls, whichever stream each call is made on."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self.side_stream = torch.cuda.Stream(device, priority=-1)
        self.last_stream = torch.cuda.current_stream(device)
        self.handle: int = self.last_stream.cuda_stream
        self.entered = next(MOMENTS)  # The moment of the last call.

    def enter(self) -> int:
        """The current stream's handle, with that stream put behind the buffer's earlier work."""
        self.entered = next(MOMENTS)
        # torch.cuda.current_stream() takes as long as a launch. Triton makes this call for that reason.
        handle = current_stream_handle(self._index)
        if handle != self.handle:
            stream = torch.cuda.current_stream(self._index)
            # No dependency can cross the edge of a capture. Whoever replays the graph orders it.
            if is_capturing(stream) == is_capturing(self.last_stream):
                stream.wait_stream(self.last_stream)
            self.last_stream, self.handle = stream, handle
        return handle

    def enter_beside(self) -> int:
        """As enter(), with no wait, which would also be for the GEMM that this call is to overlap.

        So the caller must have put the current stream behind that call.
        """
        self.entered = next(MOMENTS)
        self.last_stream = torch.cuda.current_stream(self._index)
        self.handle = self.last_stream.cuda_stream
        return self.handle

    def protect(self, *tensors: torch.Tensor | None) -> None:
        """Keep the allocator from reusing tensors from other streams while the entered one needs them."""
        for tensor in tensors:
            if tensor is not None:
                tensor.record_stream(self.last_stream)

    def run_aside(
        self, work: Callable[[], Result], tensors: Iterable[torch.Tensor | None]
    ) -> tuple[Result, EventOverlap]:
        """Queue `work` on the side stream, behind what the current stream holds."""
        return self.run_after(EventOverlap(), lambda: (work(), ()), tensors)

    def run_after(
        self,
        previous: EventOverlap,
        work: Callable[[], tuple[Result, Iterable[torch.Tensor | None]]],
        inputs: Iterable[torch.Tensor | None],
    ) -> tuple[Result, EventOverlap]:
        """Queue `work` on the side stream, behind `previous`, or the current stream if that has no event.

        It allocates there, since the current stream's free memory may still be in use after the event, and
        returns its result and the tensors that the current stream will use.
        """
        current, event = torch.cuda.current_stream(self._index), previous.event
        if event is not None:
            self.side_stream.wait_event(event)
        # An event that was taken while another device was current says nothing about this one's work.
        if event is None or event.device != current.device:
            self.side_stream.wait_event(current.record_event())
        with torch.cuda.stream(self.side_stream):
            if self._follows_last_call(previous):
                self.enter_beside()
            result, outputs = work()
        used = tuple(tensor for tensor in inputs if tensor is not None)
        self.protect(*used)
        for tensor in outputs:
            if tensor is not None:
                tensor.record_stream(current)
        return result, EventOverlap(self.side_stream.record_event(), used)

    def _follows_last_call(self, previous: EventOverlap) -> bool:
        if previous._recorded is None:
            return False
        stream, moment = previous._recorded
        return moment > self.entered and stream == self.last_stream
