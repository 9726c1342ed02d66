"""The requests that both sides get: each load puts the ranks in another state."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import NamedTuple

from .client import Answer, Endpoint

PROMPTS = (
    "The sky is blue because",
    "def binary_search(items, target):\n",
    "A function returns a value to its caller. If no value is given,",
    "The three largest cities in Europe are",
    "import os\nimport sys\n\n\nclass",
    "To make bread, first mix the flour with",
    "An exception is raised when",
    "In 1969, the first people to walk on the Moon",
)
ALONE, TOGETHER, LONG, BESIDE_LONG = "one at a time", "all at once", "a long prompt", "decoding beside it"
MOST_ALONE = 4


class Prompts(NamedTuple):
    short: list[list[int]]
    long: list[int]
    new_tokens: int

    @staticmethod
    def tokenised(server: Endpoint, texts: Sequence[str], long_tokens: int, new_tokens: int) -> Prompts:
        """The long prompt repeats the others, as far as the model's context allows."""
        answers = [server.ask("/tokenize", {"prompt": text}) for text in texts]
        short = [answer["tokens"] for answer in answers]
        length = max(min(long_tokens, answers[0]["max_model_len"] - new_tokens), 1)
        return Prompts.repeating(short, length, new_tokens)

    @staticmethod
    def repeating(short: list[list[int]], long_tokens: int, new_tokens: int) -> Prompts:
        long = islice(cycle(token for prompt in short for token in prompt), long_tokens)
        return Prompts(short, list(long), new_tokens)


def run_loads(ranks: Sequence[Endpoint], prompts: Prompts) -> dict[str, list[Answer]]:
    short, long, tokens = prompts
    alone = [rank.complete(prompt, tokens) for rank, prompt in zip(cycle(ranks), short[:MOST_ALONE])]
    with ThreadPoolExecutor(len(short)) as threads:
        together = list(threads.map(lambda rank, prompt: rank.complete(prompt, tokens), cycle(ranks), short))
        # The last rank is decoding when the first gets the long prompt.
        is_decoding = threading.Event()
        beside = threads.submit(ranks[-1].complete, short[0], tokens, lambda _: is_decoding.set())
        beside.add_done_callback(lambda _: is_decoding.set())
        is_decoding.wait()
        prefilled = ranks[0].complete(long, tokens)
    return {ALONE: alone, TOGETHER: together, LONG: [prefilled], BESIDE_LONG: [beside.result()]}
