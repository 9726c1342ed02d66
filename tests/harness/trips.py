"""Seeded inputs, and a round trip whose every value is compared with the reference."""

from dataclasses import dataclass
from itertools import cycle, islice

import torch

import ll_ep

from . import reference

FORMATS = {
    "bf16": {"use_fp8": False},
    "fp8": {},
    "round_scale": {"round_scale": True},
    "ue8m0": {"round_scale": True, "use_ue8m0": True},
}


@dataclass
class Batch:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


@dataclass(frozen=True)
class Case:
    hidden: int = 264
    experts: int = 8
    topk: int = 3
    cap: int = 8
    format: str = "fp8"
    tokens: tuple | None = None  # By rank, and repeated for more ranks. Random if None.
    seed: int = 0

    def hint(self, ranks):
        return ll_ep.Buffer.get_low_latency_rdma_size_hint(
            self.cap, self.hidden, ranks, self.experts, num_topk=self.topk
        )

    def batches(self, ranks):
        """Every rank's input, the same in every process."""
        generator = torch.Generator().manual_seed(self.seed)
        counts = self.tokens or torch.randint(1, self.cap + 1, (ranks,), generator=generator).tolist()
        return [
            Batch(
                torch.randn(count, self.hidden, generator=generator).bfloat16(),
                torch.rand(count, max(self.experts, self.topk), generator=generator).topk(self.topk).indices
                % self.experts,
                torch.rand(count, self.topk, generator=generator),
            )
            for count in islice(cycle(counts), ranks)
        ]


def as_bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(as_bits(actual.cpu()), as_bits(expected.cpu()))


def assert_same_sums(actual, expected):
    """Bit for bit, except that any NaN stands for any other."""
    assert torch.equal(actual.isnan().cpu(), expected.isnan().cpu())
    assert_same_bits(*(each.masked_fill(each.isnan(), 0) for each in (actual, expected)))


def run_expert(values, expert):
    """Stands for an expert: its output tells both the row and the expert."""
    return (values.float() * (1 + expert / 64)).bfloat16()


def unpack_exponents(words, count):
    exponents = torch.stack([words >> shift & 0xFF for shift in (0, 8, 16, 24)], dim=-1).flatten(-2)
    assert not exponents[..., count:].any()
    return (exponents[..., :count] << 23).view(torch.float32)


class Trip:
    """One rank's dispatch, experts and combine. `x`, `ids` and `weights` may be replaced by equal tensors."""

    def __init__(self, buffer, case, batches=None):
        self.buffer, self.case = buffer, case
        self.experts = reference.experts_of(buffer.rank, buffer.group_size, case.experts)
        self.batches = batches or case.batches(buffer.group_size)
        mine = self.batches[buffer.rank]
        self.x, self.ids, self.weights = (part.to(buffer.device, copy=True) for part in vars(mine).values())

    def refill(self, batches):
        """New inputs in the same tensors, as before a graph is replayed."""
        self.batches = batches
        for ours, new in zip(
            (self.x, self.ids, self.weights), vars(batches[self.buffer.rank]).values(), strict=True
        ):
            ours.copy_(new)

    def dispatch(self, **options):
        """Returns the hook."""
        self.received, self.counts, self.handle, self.event, hook = self.buffer.low_latency_dispatch(
            self.x, self.ids, self.case.cap, self.case.experts, **FORMATS[self.case.format], **options
        )
        self.values = self.received if self.case.format == "bf16" else self.received[0]
        return hook

    def run_experts(self):
        """On the rows that hold tokens. The others are left as they come, so large shapes stay cheap."""
        self.y = torch.empty_like(self.values, dtype=torch.bfloat16)
        for index, (expert, count) in enumerate(zip(self.experts, self.counts.tolist(), strict=True)):
            if count:
                self.y[index, :count] = run_expert(self.values[index, :count], expert)

    def run_experts_without_sync(self):
        first = self.experts[0]
        ids = torch.arange(first, first + len(self.experts), device=self.buffer.device)
        self.y = run_expert(self.values, ids[:, None, None])

    def combine(self, **options):
        """Returns the hook."""
        self.out, self.event, hook = self.buffer.low_latency_combine(
            self.y, self.ids, self.weights, self.handle, **options
        )
        return hook

    def encode(self, x):
        if self.case.format == "bf16":
            return x, None
        return reference.quantise(x, round_scale=self.case.format != "fp8")

    def check_dispatch(self):
        case, ranks = self.case, len(self.batches)
        ids = [batch.ids for batch in self.batches]
        values, scales = zip(*(self.encode(batch.x) for batch in self.batches), strict=True)
        assert self.values.shape == (len(self.experts), ranks * case.cap, case.hidden)
        assert self.values.dtype == values[0].dtype
        assert self.counts.dtype == torch.int32
        counts, sources, ranges = self.counts.tolist(), self.handle[0].cpu(), self.handle[1].tolist()
        assert len(counts) == len(self.experts)
        chosen = set(torch.cat([each.flatten() for each in ids]).tolist())
        for index, (expert, count) in enumerate(zip(self.experts, counts, strict=True)):
            if expert not in chosen:
                assert count == 0
                continue
            expected = reference.dispatch([as_bits(each) for each in values], ids, expert)
            assert count == len(expected)
            assert_same_bits(as_bits(self.values[index, :count]), expected)
            if case.format != "bf16":
                got, expected = self.received[1][index, :count].cpu(), reference.dispatch(scales, ids, expert)
                assert_same_bits(
                    unpack_exponents(got, expected.shape[1]) if case.format == "ue8m0" else got, expected
                )
            start = 0
            for source_ids, packed in zip(ids, ranges[index], strict=True):
                tokens = (source_ids == expert).any(1).nonzero()[:, 0].tolist()
                assert divmod(packed, 2**32) == (start, len(tokens))
                assert sources[index, start : start + len(tokens)].tolist() == tokens
                start += len(tokens)

    def expected_out(self):
        mine = self.batches[self.buffer.rank]
        outputs = run_expert(self.encode(mine.x)[0][:, None], mine.ids[..., None])
        return reference.combine(outputs, mine.ids, mine.weights, self.case.experts)

    def check_combine(self):
        assert_same_sums(self.out, self.expected_out())

    def finish(self):
        """All that follows a received dispatch."""
        self.check_dispatch()
        self.run_experts()
        self.combine()
        self.check_combine()

    def run(self):
        self.dispatch()
        self.finish()
        self.buffer.check()
        return self


class WeightedTrip(Trip):
    """Its dispatch has the weights too."""

    node_of = int  # As in reference.add_up().

    def dispatch(self, **options):
        return super().dispatch(topk_weights=self.weights, **options)

    def expected_out(self):
        mine = self.batches[self.buffer.rank]
        outputs = run_expert(self.encode(mine.x)[0][:, None], mine.ids[..., None])
        return reference.combine_by_rank(
            outputs, mine.ids, mine.weights, self.case.experts, len(self.batches), node_of=self.node_of
        )
