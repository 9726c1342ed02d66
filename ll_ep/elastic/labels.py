"""The words that tell a rank whose token it has received, and from which dispatch."""

from __future__ import annotations

from itertools import count

import torch
from torch.nn.functional import pad

from ..common.addresses import VECTOR_BYTES, WORD_BYTES

SERIAL, TOKEN, SOURCE = range(3)  # The columns.
WORDS_PER_VECTOR = VECTOR_BYTES // WORD_BYTES
SERIALS = 2**24 - 1  # They travel back as FP32.

_dispatches = count()


def new_serial() -> int:
    """Never zero, which is the serial of a row that holds no token."""
    return next(_dispatches) % SERIALS + 1


def new_labels(rank: int, tokens: int, serial: int, device: torch.device) -> torch.Tensor:
    labels = torch.full((tokens, WORDS_PER_VECTOR), rank, dtype=torch.int32, device=device)
    labels[:, SERIAL] = serial
    labels[:, TOKEN] = torch.arange(tokens, dtype=torch.int32, device=device)
    return labels


def as_rows(words: torch.Tensor) -> torch.Tensor:
    """32-bit words in the form that a dispatch takes, and copies bit for bit."""
    return pad(words, (0, -words.shape[1] % WORDS_PER_VECTOR)).contiguous().view(torch.bfloat16)


def sources_of(labels: torch.Tensor, ranks: int) -> torch.Tensor:
    """bool [rows, ranks]: the rank that each row is from, if any."""
    source = labels[:, SOURCE].where(labels[:, SERIAL] > 0, -1)
    return source[:, None] == torch.arange(ranks, device=labels.device)
