"""The binding in csrc/normal. A plain `int` that names a tensor is its address, and 0 if there is none.

An `object` is one of the package's layouts, whose fields the binding reads by name.
"""

SUMMARY_TOTALS: int

Strided = tuple[int, int]  # An address, and the bytes from row to row.
Ids = tuple[int, bool]  # An address, and whether they are int64.

class Endpoint:
    def __init__(
        self,
        region: object,
        timeout_ns: int,
        nodes: object,
        remote_offset: int,
        device: int,
        channels_per_sm: int,
        shared_bytes: int,
        network_kernels: list[int],
    ) -> None: ...
    def layout(
        self,
        stream: int,
        num_sms: int,
        experts: int,
        ids: Ids,
        tokens: int,
        topk: int,
        counts: int,
        in_rank: int,
    ) -> None: ...
    def call(self, stream: int, wire: object, rings: object, first_dispatch: int) -> Call: ...

class Call:
    def set_inputs(self, x: Strided, sides: Strided, weights: int) -> None: ...
    def set_counters(self, tokens: int, waited_ns: int) -> None: ...
    def set_choices(self, scales: int, ids: Ids) -> None: ...
    def set_handle(
        self,
        tokens: int,
        dispatch: int,
        masks: int,
        sent: int,
        starts: int,
        has_bad_id: int,
        forwarded_masks: int,
    ) -> None: ...
    def set_routing(
        self,
        in_rank: int,
        per_expert: int,
        summary: int,
        row_room: int,
        forward_room: int,
        expert_row_room: int,
    ) -> None: ...
    def set_grouping(
        self, choice_rows: int, choice_offsets: int, counts: int, offsets: int, starts: int, alignment: int
    ) -> None: ...
    def set_expert_rows(self, rows: int, topk: int) -> None: ...
    def route(self) -> None: ...
    def meet(self) -> None: ...
    def pack(self, rows: int, ids: Ids, weights: int) -> None: ...
    def dispatch(self, values: Strided, scales: int, row_weights: int) -> None: ...
    def combine(self, sums: Strided, side_sums: Strided, biases: list[Strided], is_fp16: bool) -> None: ...
    def spoil_if_failed(self, arrays: list[tuple[int, int]]) -> None: ...
