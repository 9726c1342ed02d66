"""`ll-ep bench`. Its times are not judged here."""

import json
import os
import sys
from dataclasses import replace

import pytest
import torch

from ll_ep.tools.bench.job import ERROR_LIMIT, Batch, Job
from ll_ep.tools.models import PRESETS

from ..harness.commands import as_rank, finish, free_port, refusal_of, start

HIDDEN = 264
SMALL = ["--hidden", HIDDEN, "--seconds", 0.01]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
JOB = Job([], PRESETS["qwen3-30b"], [128], 128, "uniform", "fp8", False, 1, None, None, None, None)
# It forgets one token's last expert, from its `first`-th combine on.
FAULTY_MODULE = """
import itertools, ll_ep

class Buffer(ll_ep.Buffer):
    calls = itertools.count(1)

    def low_latency_combine(self, x, ids, weights, handle, **options):
        weights = weights.clone()
        if next(self.calls) >= {first}:
            weights[0, -1] = 0
        return super().low_latency_combine(x, ids, weights, handle, **options)
"""


@pytest.mark.parametrize("device", DEVICES)
def test_every_contender_is_checked_timed_and_drawn(device, tmp_path):
    """Every token takes all four experts, so the bytes on the link are known."""
    files = ["--json", tmp_path / "results.json", "--plot", tmp_path / "results.svg"]
    shape = ["--experts", 4, "--topk", 4, "--tokens", 5, 1, "--ranks", 2]
    printed, progress = finish(start("bench", "--device", device, *SMALL, *shape, *files))
    assert "[16/16] all-to-all, 5 tokens" in progress
    assert ("mean little" in printed) == (device == "cuda" and torch.cuda.device_count() < 2)
    row, fp8_row = 2 * HIDDEN, HIDDEN + 3 * 4
    per_token = {
        "ll_ep": (fp8_row, 2 * row),
        "weighted": (fp8_row, row),
        "token-major": (row, row),
        "in-slot": (row, row),
        "elastic": (row, row),
        "expanded": (row, 2 * row),
        "allgather": (row, row),
        "all-to-all": (2 * row, 2 * row),
    }
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [(each["contender"], each["tokens"]) for each in results] == [
        (name, tokens) for name in per_token for tokens in (1, 5)
    ]
    for result in results:
        name, tokens = result["contender"], result["tokens"]
        assert list(result["link_bytes"].values()) == [tokens * each for each in per_token[name]]
        assert result["timed"] == ("graph" if device == "cuda" and name != "all-to-all" else "eager")
        assert list(result["phases"]) == ["dispatch", "combine"]
        assert all(0 < phase["median_us"] <= phase["p99_us"] for phase in result["phases"].values())
        assert f"{result['round_trip_us']:.1f}" in printed
        assert name in (tmp_path / "results.svg").read_text()


@pytest.mark.parametrize("device", DEVICES)
def test_under_torchrun_with_hooks_and_uneven_experts(device):
    options = ["--hooks", "--routing", "skewed", "--format", "bf16", "--experts", 9, "--tokens", 3]
    command = start(
        "bench",
        "weighted",
        "in-slot",
        "elastic",
        "expanded",
        "ll_ep",
        "token-major",
        "--device",
        device,
        *SMALL,
        *options,
        torchrun=2,
    )
    printed = finish(command)[0]
    assert printed.count("skewed routing; 2 rank(s)") == 1
    assert all(f"{call} {half}" in printed for call in ("dispatch", "combine") for half in ("send", "hook"))


@pytest.mark.parametrize(("first", "when"), [(1, "before"), (2, "after")])
def test_a_module_that_gives_a_wrong_result_fails(first, when, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_MODULE.format(first=first))
    options = ["--ranks", 1, "--experts", 16, "--tokens", 32, *SMALL]
    command = start("bench", "faulty", *options, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    printed, errors = finish(command, status=1)
    assert f"faulty is wrong at 32 tokens {when} timing" in errors
    assert not printed


def test_ll_ep_is_not_timed_under_deep_ep_s_name():
    printed, errors = finish(start("run", "-m", "ll_ep", "bench", "deep_ep", "ll_ep", *SMALL), status=2)
    assert "deep_ep.Buffer is ll_ep's own" in errors and not printed


def test_every_launched_rank_refuses_a_file_that_the_first_cannot_write(tmp_path):
    files, port = ["--json", tmp_path / "results.json", "--plot", "/proc/results.svg"], free_port()
    ranks = [start("bench", "--device", "cpu", *SMALL, *files, **as_rank(rank, 2, port)) for rank in range(2)]
    first, second = ("".join(finish(rank, status=2)) for rank in ranks)
    assert "/proc/results.svg cannot be written" in first
    assert "[1/" not in first and "Traceback" not in first + second
    assert not list(tmp_path.iterdir())


def test_skewed_routing_has_hot_experts_that_all_ranks_share():
    def loads(routing, rank):
        batch = Batch(replace(JOB, routing=routing), 128, rank, 8, torch.device("cpu"))
        assert (batch.ids.sort().values.diff() > 0).all()
        assert batch.error_of(torch.full_like(batch.x, torch.nan)) > ERROR_LIMIT
        return batch.ids.flatten().bincount(minlength=128)

    assert loads("uniform", 0).max() < 3 * 8
    assert loads("skewed", 0).max() > 10 * 8
    assert loads("skewed", 0).argmax() == loads("skewed", 1).argmax()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["no_such_module"], "is no module with a Buffer (No module named"),
        (["json"], "has no attribute 'Buffer'"),
        (["--cap", 4], "raise the cap"),
        (["--max-sms", 1], "at least 2"),
        (["--seconds", "nan"], "positive and finite"),
        (["--plot", "results.txt"], "must end in .svg"),
        (["--json", "nowhere/results.json"], "a folder that exists"),
        (["--json", "/proc/results.json"], "cannot be written"),
        (["--plot", "/proc/results.svg"], "cannot be written"),
        (["--device", "cpu", "--backend", "cuda"], "needs a CUDA device"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(arguments, text, capsys):
    assert text in refusal_of(capsys, "bench", *arguments)
