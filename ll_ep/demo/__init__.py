"""`ll-ep demo`: starts the ranks and reports on them."""

from __future__ import annotations

import pickle
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from .decoding import Outcome, decode_and_compare
from .models import Conversation, load_model
from .sharding import find_experts

# Rounding adds up over the layers, and now and then tips a router's near tie. How much it comes to
# depends on the model, so it is measured. A short run may happen to see little of it.
ROUNDING_MARGIN = 2
LEAST_TOLERANCE = 0.05


def run_demo(name: str | None, prompt: str | None, ranks: int, steps: int, device_type: str | None) -> int:
    gpus = 0 if device_type == "cpu" else torch.cuda.device_count()
    try:
        if device_type == "cuda" and not gpus:
            raise ValueError("--device is cuda, but torch sees no GPU")
        # Here, so that the model is downloaded once, and refused once.
        summary = _describe_model(name)
        conversation = Conversation(name, prompt, ranks)
    except (OSError, ValueError) as refusal:
        print(f"ll-ep demo: {refusal}", file=sys.stderr)
        return 2
    print(
        f"{summary}, over {ranks} ranks on {f'{min(gpus, ranks)} GPU(s)' if gpus else 'the CPU'}", flush=True
    )

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run_rank, (name, conversation.prompts, steps, gpus, Path(folder)), ranks)
        outcomes: list[Outcome] = [
            pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)
        ]

    first = outcomes[0]
    print(conversation.describe(first.tokens))
    milliseconds = 1e3 * statistics.median(first.step_seconds[1:] or first.step_seconds)
    print(f"{first.backend} backend: {milliseconds:.1f} ms per step")
    if 0 < gpus < ranks:
        print("The ranks take turns on a shared GPU, so that time means little.")
    error = float(torch.tensor([outcome.error for outcome in outcomes]).max())  # Unlike max(), keeps a NaN.
    rounding = max(outcome.rounding for outcome in outcomes)
    agrees = error < max(ROUNDING_MARGIN * rounding, LEAST_TOLERANCE)
    same_choices = sum(outcome.same_choices for outcome in outcomes)
    print(
        f"logits {'agree with' if agrees else 'DIFFER from'} the unsharded model: error {error:.3f}, "
        f"where BF16 rounding alone gives {rounding:.3f}; same top token in {same_choices} of {ranks * steps}"
    )
    return 0 if agrees else 1


def _describe_model(name: str | None) -> str:
    model = load_model(name)
    layers = list(find_experts(model).values())
    title = name or f"a seeded {type(model).__name__}"
    return f"{title}: {len(layers)} layers of {layers[0].num_experts} experts"


def _run_rank(
    rank: int, name: str | None, prompts: list[list[int]], steps: int, gpus: int, folder: Path
) -> None:
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    torch.set_num_threads(max(torch.get_num_threads() // len(prompts), 1))
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / "store")), rank=rank, world_size=len(prompts)
    )
    (folder / str(rank)).write_bytes(pickle.dumps(decode_and_compare(name, prompts, steps, device)))
    dist.destroy_process_group()
