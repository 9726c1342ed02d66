"""What dispatch and combine must give, written plainly. It shares no code with ll_ep."""

import torch


def experts_of(rank, ranks, experts):
    return torch.arange(experts).tensor_split(ranks)[rank].tolist()


def quantise(x, round_scale):
    """FP8 values and FP32 scales."""
    values, scales = [], []
    for group in x.float().split(128, dim=1):
        amax = group.abs().amax(1, keepdim=True).clamp(min=1e-4)
        scale, multiplier = amax * (1 / 448), torch.tensor(448.0) / amax
        if round_scale:
            scale = scale.double().log2().ceil().exp2().float()
            multiplier = 1 / scale
        values.append((group * multiplier).clamp(-448, 448).to(torch.float8_e4m3fn))
        scales.append(scale)
    return torch.cat(values, 1), torch.cat(scales, 1)


def dispatch(rows_by_rank, ids_by_rank, expert):
    """The rows that `expert` gets."""
    return torch.cat(
        [rows[(ids == expert).any(1)] for rows, ids in zip(rows_by_rank, ids_by_rank, strict=True)]
    )


def combine(outputs, ids, weights, experts):
    """`outputs[t, k]` is what expert `ids[t, k]` made of token t."""
    total = torch.zeros_like(outputs[:, 0], dtype=torch.float32)
    for k in range(ids.shape[1]):
        chosen = (ids[:, k, None] >= 0) & (ids[:, k, None] < experts)
        total += torch.where(chosen, outputs[:, k].float() * weights[:, k, None], 0)
    return total.masked_fill(has_bad_id(ids, experts), torch.nan).bfloat16()


def add_up(rows_by_rank, node_of=lambda rank: rank, on_the_way=lambda rows: rows):
    """In FP32. Ranks for which `node_of` is alike are summed and rounded first."""
    nodes = {}
    for rank in rows_by_rank:
        nodes.setdefault(node_of(rank), []).append(rank)
    total = 0.0
    for ranks in nodes.values():
        rows = [rows_by_rank[rank] for rank in sorted(ranks)]
        total = total + on_the_way(sum(row.float() for row in rows).to(rows[0].dtype)[None])[0].float()
    return total


def nodes_seen_from(rank, node_size):
    """A `node_of` for which all nodes sum, except that of `rank`."""
    return lambda peer: peer if peer // node_size == rank // node_size else peer - peer % node_size


def combine_by_rank(
    outputs, ids, weights, experts, ranks, on_the_way=lambda rows: rows, node_of=lambda rank: rank
):
    """As combine() where the dispatch had the weights: a rank sums its experts' rows, and rounds that sum."""
    homes = {expert: rank for rank in range(ranks) for expert in experts_of(rank, ranks, experts)}
    total = torch.zeros_like(outputs[:, 0], dtype=torch.float32)
    for token, chosen in enumerate(ids.tolist()):
        by_rank = {}
        for k, expert in enumerate(chosen):
            if expert in homes:
                terms = by_rank.setdefault(homes[expert], {})
                row, earlier = terms.get(expert, (outputs[token, k].float(), 0))
                terms[expert] = row, earlier + weights[token, k]
        sums = {
            rank: sum(row * weight for row, weight in terms.values()).bfloat16()
            for rank, terms in by_rank.items()
        }
        total[token] += add_up(sums, node_of, on_the_way)
    return total.masked_fill(has_bad_id(ids, experts), torch.nan).bfloat16()


def has_bad_id(ids, experts):
    return ((ids < -1) | (ids >= experts)).any(1, keepdim=True)
