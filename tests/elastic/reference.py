"""What DeepEP V2's calls return, one token at a time. Any rank can draw all the inputs."""

from functools import cached_property

import torch

from ..harness.normal_trips import assert_same, bits


def aligned(count, alignment):
    return -(-count // alignment) * alignment


def parts_of(rows):
    return rows if isinstance(rows, tuple) else (rows, None)


class Reference:
    node_of = int  # As in add_up() of the harness.

    def __init__(self, case, rank, ranks, cap):
        self.case, self.rank, self.ranks, self.cap = case, rank, ranks, cap
        self.everyone = [self._without_repeats(case.inputs(each, "cpu")) for each in range(ranks)]
        self.sent, self.experts = self.everyone[rank], case.local_experts(rank, ranks)
        self.homes = [home for home in range(ranks) for _ in case.local_experts(home, ranks)]
        # Of each received token: its source, its place there, and its local ids.
        self.received = [
            (source, token, [each - self.experts.start if each in self.experts else -1 for each in ids])
            for source, sent in enumerate(self.everyone)
            for token, ids in enumerate(sent.ids.tolist())
            if any(each in self.experts for each in ids)
        ]
        self.counts = [sum(each in ids for *_, ids in self.received) for each in range(len(self.experts))]

    @staticmethod
    def _without_repeats(inputs):
        ids = inputs.ids
        return inputs._replace(ids=ids.masked_fill((ids[:, :, None] == ids[:, None]).tril(-1).any(2), -1))

    @cached_property
    def outputs(self):
        """[source][token, k]: sizes so unlike, and cancelling, that any other order of a sum shows."""
        draws = [torch.Generator().manual_seed(source) for source in range(self.ranks)]
        sizes = torch.tensor([1.0, -1.0, 2.0**30, -(2.0**30), 1.0078125, 3.0]).bfloat16()
        shapes = [(*sent.ids.shape, self.case.hidden) for sent in self.everyone]
        return [
            sizes[torch.randint(6, shape, generator=draw)] for shape, draw in zip(shapes, draws, strict=True)
        ]

    def slots(self, alignment):
        """Each received token's expanded row for each choice."""
        free = [
            sum(aligned(count, alignment) for count in self.counts[:each]) for each in range(len(self.counts))
        ]
        slots = []
        for *_, ids in self.received:
            slots.append([free[each] if each >= 0 else -1 for each in ids])
            free = [row + (expert in ids) for expert, row in enumerate(free)]
        return slots

    def check_dispatch(self, results, alignment, is_expanded, is_exact, has_zero_padding=False):
        rows, ids, weights, handle = results
        values, scales, weights = (
            None if each is None else each.cpu() for each in (*parts_of(rows), weights)
        )
        slots, count, topk = self.slots(alignment), len(self.received), self.case.topk
        unused = torch.ones(len(values), dtype=torch.bool)
        for row, (source, token, local) in enumerate(self.received):
            sent = self.everyone[source]
            for k in [k for k in range(topk) if local[k] >= 0]:
                at = slots[row][k] if is_expanded else row
                assert_same(values[at], sent.values[token])
                assert scales is None or torch.equal(scales[at], sent.scales[token])
                assert (weights[at] if is_expanded else weights[at, k]) == sent.weights[token, k]
                unused[at] = False
        padded = [aligned(each, alignment) for each in self.counts]
        if is_expanded:
            padding = unused[: sum(padded)]
            assert ids is None and not weights[: len(padding)][padding].any()
            for part in (values, scales) if has_zero_padding else ():
                assert part is None or not bits(part.contiguous())[: len(padding)][padding].any()
        else:
            assert (
                ids[:count].tolist() == [local for *_, local in self.received] and (ids[count:] == -1).all()
            )
        assert len(values) == (sum(padded) if is_expanded else count) if is_exact else len(values) >= count
        assert handle.num_recv_tokens_per_expert_list == (padded if is_exact else [])

        ends = self.counts if is_expanded else padded
        psums = [sum(padded[:each]) + end for each, end in enumerate(ends)]
        by_rank = [sum(source <= each for source, *_ in self.received) for each in range(self.ranks)]
        assert handle.psum_num_recv_tokens_per_expert.tolist() == psums
        assert handle.num_unaligned_recv_tokens_per_expert.tolist() == self.counts
        assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == by_rank
        assert handle.recv_src_metadata[:count].tolist() == [
            [
                source * self.cap + token,
                source * topk + max(k for k in range(topk) if local[k] >= 0),
                *(slots[row] if is_expanded else [-1] * topk),
            ]
            for row, (source, token, local) in enumerate(self.received)
        ]
        assert (handle.recv_src_metadata[count:] == -1).all()
        assert handle.dst_buffer_slot_idx.tolist() == self._places_on_ranks()
        assert {each.dtype for each in (handle.recv_src_metadata, handle.dst_buffer_slot_idx)} == {
            torch.int32
        }

    def _homes_of(self, ids):
        return [self.homes[each] if each >= 0 else None for each in ids]

    def _places_on_ranks(self):
        places, free = [], [self.rank * self.cap] * self.ranks
        for homes in map(self._homes_of, self.sent.ids.tolist()):
            places.append(
                [-1 if at is None or at in homes[k + 1 :] else free[at] for k, at in enumerate(homes)]
            )
            free = [place + (home in homes) for home, place in enumerate(free)]
        return places

    def run_experts(self, rows, alignment, is_expanded):
        """Spare rows and padding are NaN."""
        y, slots = torch.full((rows, self.case.hidden), torch.nan).bfloat16(), self.slots(alignment)
        for row, (source, token, local) in enumerate(self.received):
            ours = [k for k, each in enumerate(local) if each >= 0]
            if is_expanded:
                y[[slots[row][k] for k in ours]] = self.outputs[source][token, ours]
            else:
                y[row] = self._add_up(self.outputs[source][token, ours])
        return y

    def sums(self, biases, sums_on_ranks):
        """The biases first, and then a rank's sum, or a node's, where its last choice stands."""
        sums = torch.empty(len(self.sent.ids), self.case.hidden).bfloat16()
        for token, homes in enumerate(map(self._homes_of, self.sent.ids.tolist())):
            outputs, terms = self.outputs[self.rank][token], [bias[token] for bias in biases]
            nodes = [None if home is None else self.node_of(home) for home in homes]
            for k, node in enumerate(nodes):
                if node is not None and not sums_on_ranks:
                    terms.append(outputs[k])
                elif node is not None and node not in nodes[k + 1 :]:
                    ranks = sorted({home for home, at in zip(homes, nodes, strict=True) if at == node})
                    by_rank = (self._add_up(outputs[[home == rank for home in homes]]) for rank in ranks)
                    terms.append(self._add_up(by_rank))
            sums[token] = self._add_up(terms)
        return sums

    def _add_up(self, terms):
        return sum(
            (term.float() for term in terms), torch.zeros(self.case.hidden, dtype=torch.float32)
        ).bfloat16()
