"""A round trip in the token-major layout, with every value compared with a plain reference."""

import torch

from . import reference
from .trips import as_bits, assert_same_bits, assert_same_sums

KINDS = ("bf16", "fp16", "fp8", "mxfp8")


def given(x, kind):
    """The tensors that an engine would pass for the rows `x`."""
    if kind in ("bf16", "fp16"):
        return (x.to(torch.float16 if kind == "fp16" else torch.bfloat16),)
    values, scales = reference.quantise(x, round_scale=False)
    return values, scales if kind == "fp8" else scales.view(torch.uint8).repeat(1, 3)


def weighted_row(values, ids, weights, dtype):
    """Stands for a rank's experts: exact in FP32, so that it is the same on any device."""
    factor = ((ids + 1) * (weights * 16).round()).sum(1, keepdim=True) / 1024
    return (values.float() * factor).to(dtype)


class TokenTrip:
    node_of = int  # As in reference.add_up().

    def __init__(self, buffer, case, kind="bf16", batches=None, slot=None):
        self.buffer, self.case, self.kind, self.slot = buffer, case, kind, slot
        self.dtype = torch.float16 if kind in ("fp16", "mxfp8") else torch.bfloat16
        self.batches = batches or case.batches(buffer.group_size)
        self.inputs = [each.to(buffer.device, copy=True) for each in self.mine()]

    def mine(self):
        batch = self.batches[self.buffer.rank]
        return *given(batch.x, self.kind), batch.ids, batch.weights

    def refill(self, batches):
        self.batches = batches
        for ours, new in zip(self.inputs, self.mine(), strict=True):
            ours.copy_(new)

    def dispatch(self, **options):
        *x, ids, weights = self.inputs
        rows, self.ids, self.weights, self.handle, hook = self.buffer.dispatch_tokens(
            tuple(x) if len(x) == 2 else x[0],
            ids,
            weights,
            self.case.cap,
            self.case.experts,
            slot=self.slot,
            **options,
        )
        self.rows = rows if len(x) == 2 else (rows,)
        return hook

    def combine(self, **options):
        y = weighted_row(self.rows[0], self.ids, self.weights, self.dtype)
        y.masked_fill_((self.ids < 0).all(1, keepdim=True), torch.nan)
        self.out, hook = self.buffer.combine_tokens(y, self.handle, **options)
        return hook

    def seen_by(self, rank, batch):
        experts = reference.experts_of(rank, len(self.batches), self.case.experts)
        theirs = torch.isin(batch.ids, torch.tensor(experts, dtype=torch.int64))
        return batch.ids.where(theirs, -1), batch.weights.where(theirs, 0)

    def check_dispatch(self):
        parts = [each.cpu().split(self.case.cap) for each in (self.ids, self.weights, *self.rows)]
        assert self.ids.dtype == self.inputs[-2].dtype
        for batch, ids, weights, *rows in zip(self.batches, *parts, strict=True):
            tokens, (expected_ids, expected_weights) = len(batch.x), self.seen_by(self.buffer.rank, batch)
            assert ids[:tokens].tolist() == expected_ids.tolist()
            assert_same_bits(weights[:tokens], expected_weights)
            assert (ids[tokens:] == -1).all() and not weights[tokens:].any()
            came = (expected_ids >= 0).any(1)
            for ours, sent in zip(rows, given(batch.x, self.kind), strict=True):
                assert ours.dtype == sent.dtype
                assert torch.equal(as_bits(ours)[:tokens][came], as_bits(sent)[came])

    def check_combine(self):
        batch = self.batches[self.buffer.rank]
        values = given(batch.x, self.kind)[0]
        views = [self.seen_by(rank, batch) for rank in range(len(self.batches))]
        groups = {}
        for rank, view in enumerate(views):
            chosen, rows = groups.get(self.node_of(rank), (False, 0))
            returned = (
                weighted_row(values, *view, self.dtype).float().where((view[0] >= 0).any(1, keepdim=True), 0)
            )
            groups[self.node_of(rank)] = chosen | (view[0] >= 0), rows + returned
        total = torch.zeros(batch.x.shape)
        for k in range(batch.ids.shape[1]):  # A row is added where its first expert stands.
            for chosen, rows in groups.values():
                is_first = chosen[:, k] & ~chosen[:, :k].any(1)
                total += rows.to(self.dtype).float().where(is_first[:, None], 0)
        total.masked_fill_(reference.has_bad_id(batch.ids, self.case.experts), torch.nan)
        assert_same_sums(self.out, total.to(self.dtype))

    def finish(self):
        self.check_dispatch()
        self.combine()
        self.check_combine()

    def run(self):
        self.dispatch()
        self.finish()
        return self
