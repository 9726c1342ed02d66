"""The binding in csrc/internode_ll. An `int` that names a tensor is its address, and 0 if there is none.

An `object` is one of the package's layouts, whose fields the binding reads by name.
"""

from collections.abc import Callable, Iterator

from torch import Tensor

ARCHITECTURES: tuple[int, ...]
HANDLE_HEAD_BYTES: int
MOST_PUT_SHARED_BYTES: int

class Endpoint:
    # A field of each mailbox: the bytes from the buffer's start to the first, and from each to the next.
    masks: tuple[int, int]
    bytes_sent: tuple[int, int]
    def __init__(
        self, region: object, timeout_ns: int, layout: object, device: int, max_sms: int, /
    ) -> None: ...
    def connect(self, layout: object, stages: object, kernels: list[int], may_sum: bool, /) -> None: ...

class HandleLayout:
    nbytes: int
    ranges_offset: int
    sources_offset: int

class SentCall:
    def add_biases(self, first: int, second: int, /) -> None: ...
    def receive(self, stream: int, /) -> None: ...

class Plan:
    handles: HandleLayout
    def __init__(self, endpoint: Endpoint, shape: object, wire: object, scales: object, /) -> None: ...
    def has_flags(self, tokens: int, is_deferred: bool, /) -> bool: ...
    def has_bundles(self, tokens: int, /) -> bool: ...
    def rows_in_place(self, slot: int, /) -> tuple[int, int]: ...
    def dispatch(
        self,
        stream: int,
        handle: int,
        tokens: int,
        has_flags: bool,
        x: int,
        token_stride: int,
        ids: int,
        wide_ids: bool,
        weights: int,
        global_scale: int,
        values: int,
        scales: int,
        counts: int,
        is_deferred: bool,
        cumulative: int,
        cumulative_stride: int,
        waited: int,
        waited_stride: int,
        /,
    ) -> SentCall: ...
    def dispatch_tokens(
        self,
        stream: int,
        handle: int,
        tokens: int,
        has_flags: bool,
        slot: int,
        wide_ids: bool,
        token_bytes: int,
        global_scale: int,
        values: int,
        scales: int,
        ids: int,
        weights: int,
        received_values: int,
        received_scales: int,
        received_ids: int,
        received_weights: int,
        is_deferred: bool,
        cumulative: int,
        cumulative_stride: int,
        waited: int,
        waited_stride: int,
        /,
    ) -> SentCall: ...
    def dispatch_compact(
        self,
        stream: int,
        handle: int,
        tokens: int,
        has_flags: bool,
        wide_ids: bool,
        values: int,
        scales: int,
        ids: int,
        weights: int,
        received: list[int],
        is_deferred: bool,
        cumulative: int,
        cumulative_stride: int,
        waited: int,
        waited_stride: int,
        /,
    ) -> SentCall: ...
    def combine(
        self,
        stream: int,
        handle: int,
        tokens: int,
        has_flags: bool,
        epoch: int,
        x: int,
        expert_stride: int,
        row_stride: int,
        ids: int,
        wide_ids: bool,
        weights: int,
        out: int,
        has_hook: bool,
        is_deferred: bool,
        spoils_out: bool,
        waited: int,
        waited_stride: int,
        sms: int,
        signals: int,
        signals_per_expert: int,
        block_rows: int,
        threshold: int,
        /,
    ) -> SentCall: ...

class Routing:
    memory: Tensor
    stream: int
    tokens: int
    has_flags: bool
    has_combined: bool
    is_received: bool
    def sources(self) -> Tensor: ...
    def ranges(self) -> Tensor: ...

def new_routing(views: object, memory: Tensor, stream: int, tokens: int, has_flags: bool, /) -> Routing: ...

class UsualContext:
    stream: int
    is_retired: bool
    def __init__(
        self,
        backend: object,
        memory: Tensor,
        reports: list[int],
        empty: Callable[..., Tensor],
        streams: object,
        moments: Iterator[int],
        /,
    ) -> None: ...

class UsualHook:
    def __call__(self) -> None: ...

class UsualDispatch:
    def send(
        self,
        engine: object,
        values: object,
        scales: object,
        ids: object,
        weights: object,
        is_deferred: bool,
        /,
    ) -> tuple[int, Routing, UsualHook | None, tuple[Tensor | None, ...]] | None: ...

class UsualCombine:
    def send(
        self,
        engine: object,
        routing: Routing,
        receipt: object,
        rows: object,
        ids: object,
        weights: object,
        out: object,
        is_deferred: bool,
        /,
    ) -> tuple[Tensor, UsualHook | None] | None: ...

def new_usual_dispatch(fields: object, checked: tuple[Tensor | None, ...], /) -> UsualDispatch: ...
def new_usual_combine(fields: object, checked: tuple[Tensor | None, ...], /) -> UsualCombine: ...
