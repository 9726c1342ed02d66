"""A combine in normal mode. The rows go back as a dispatch, so that each token can sum them in V2's order."""

from __future__ import annotations

import torch

from ..normal import calls as normal_calls
from ..normal.config import Config
from ..normal.engine import NormalEngine, Timing
from ..permutation import Permutation, permute, unpermute
from .handle import Expected, NormalWay
from .labels import SERIAL, TOKEN, as_rows, sources_of
from .layout import OptionalTensor, weights_by_choice

ECHOED = 2  # The first columns of a label, which return with its row.


def send_back(
    engine: NormalEngine,
    x: torch.Tensor,
    weights: OptionalTensor,
    way: NormalWay,
    spare: int,
    config: Config,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows that come back, with `spare` more after them, and each one's label and weights."""
    labels, grouped = way.received.labels, way.received.grouped
    if grouped is not None and way.expected.has_row_per_expert:
        labels = permute(as_rows(labels), grouped)[0].view(torch.int32)
        weights = None if weights is None else weights[:, None]
    elif grouped is not None:
        x = unpermute(x, grouped)
        weights = None if weights is None else weights_by_choice(weights, grouped.rows)
    echo = labels[:, :ECHOED].float()
    sides = echo if weights is None else torch.cat([echo, weights.float()], 1)
    in_rank = sources_of(labels, engine.ranks)
    no_counts, room = labels.new_zeros(engine.ranks), way.expected.most_rows + spare
    if engine.start_call(mid_trip=True).nodes.count > 1:  # It also forwards for ranks that have more tokens.
        most_terms = way.expected.rows.shape[1]
        if not way.expected.has_row_per_expert:
            most_terms = min(most_terms, engine.ranks)
        room = max(room, way.cap * most_terms)
    rows, _, sides, *_ = normal_calls.dispatch(
        engine, x, None, in_rank, no_counts, None, sides, 1, max(room, 1), config, Timing()
    )
    return rows, sides


def add_up(
    rows: torch.Tensor, sides: torch.Tensor, expected: Expected, biases: tuple[torch.Tensor, ...]
) -> tuple[torch.Tensor, OptionalTensor]:
    """The biases first and then each row at its last choice, in FP32."""
    tokens = len(expected.rows)
    own = torch.arange(tokens, dtype=torch.int32, device=rows.device)[:, None]
    labels, weights = sides[expected.rows.clamp(min=0)].tensor_split([ECHOED], 2)
    # Another label is from a rank that has passed another handle, or from a call that has failed.
    is_foreign = (labels[..., SERIAL] != expected.serial) | (labels[..., TOKEN] != own)
    is_lost = (is_foreign & (expected.rows >= 0)).any(1, keepdim=True) | expected.has_bad_id
    columns = []
    for number, bias in enumerate(biases):
        first = expected.most_rows + number * tokens
        rows[first : first + tokens] = bias
        columns.append(first + own)
    terms = torch.cat([*columns, expected.terms], 1)
    sums = unpermute(rows, Permutation._of_terms(terms, len(rows), is_lost))
    if sides.shape[1] == ECHOED:
        return sums, None
    weights = weights[..., 0] if expected.has_row_per_expert else weights.diagonal(0, 1, 2)
    return sums, weights.where(expected.rows >= 0, 0).masked_fill(is_lost, torch.nan)
