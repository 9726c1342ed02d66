"""Real vLLM with other families, quantisations and parallel layouts, against a single server.

Set LL_EP_TEST_FAMILIES to a folder that `vllm_families` has filled, and the models are not trained again.
"""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

pytest.importorskip("vllm")

from ll_ep.comm.rendezvous import LOOPBACK
from ll_ep.tools.compare.client import Endpoint
from ll_ep.tools.compare.loads import PROMPTS, Prompts, run_loads
from ll_ep.tools.compare.servers import SHARE_OF_A_GPU, Deployment, Placement, Process, free_port
from ll_ep.tools.world import sharing_a_gpu

from ..harness import commands
from .answers import assert_agree
from .test_vllm_serve import (
    COMMON,
    ENVIRONMENT,
    NEW_TOKENS,
    QUICK,
    STOPPING,
    TOLERANT,
    await_status,
    up,
)
from .vllm_families import CONTEXT, make_families

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]

FLAG, STARTED_TOGETHER = ["--ep-backend", "ll_ep"], 4
REARRANGING = '{"num_redundant_experts":2,"window_size":8,"step_interval":16,"use_async":false}'
# MLA's prefill has no Triton kernel, and symmetric memory needs a GPU for each rank.
OWN_ENVIRONMENT = {"VLLM_MLA_DISABLE": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}


class Case(NamedTuple):
    model: str
    flags: tuple = ()  # The single server gets them too.
    own_flags: tuple = ()
    workers: int = 0  # Of each data-parallel rank, if one server balances the load. LoRA needs that.


CASES = {
    "deepseek-v2": Case("deepseek-v2"),
    "glm-4.5-mtp": Case("glm-4.5", ("--speculative-config", '{"method":"mtp","num_speculative_tokens":1}')),
    "gpt-oss": Case("gpt-oss"),
    "llama-4": Case("llama-4"),
    "mixtral-fp16": Case("mixtral", ("--dtype", "float16")),
    "per-tensor-fp8": Case("per-tensor-fp8"),
    "int8": Case("int8"),
    "tp": Case("qwen3", own_flags=("-tp", "2", "--disable-custom-all-reduce"), workers=2),
    "pp": Case("qwen3", own_flags=("-pp", "2"), workers=2),
    "lora": Case("qwen3", ("--enable-lora", "--lora-modules", "adapted=FOLDER/adapter"), workers=1),
    "eplb": Case("qwen3", own_flags=("--enable-eplb", "--eplb-config", REARRANGING)),
    "masking": Case("qwen3", own_flags=(*TOLERANT, *STOPPING, "--additional-config", '{"ep_timeout_s":10}')),
}


def flags_of_workers(workers):
    """vLLM gives each worker of a machine its own GPU, so each of these stands for a machine."""
    meeting = ["--master-addr", LOOPBACK, "--master-port", free_port(), "--nnodes", 2 * workers]
    meeting += ["-dp", 2, "--data-parallel-address", LOOPBACK, "--data-parallel-rpc-port", free_port()]
    for node in range(2 * workers):
        role = ["--headless"] if node else ["--api-server-count", 1]
        yield list(map(str, [*meeting, "--node-rank", node, *role]))


class Workers(Deployment):
    def __init__(self, model, flags, workers, logs, name):
        self.everyone = [
            Process(model, [*SHARE_OF_A_GPU, *own, *flags], sharing_a_gpu(node), logs / f"{name}-{node}.log")
            for node, own in enumerate(flags_of_workers(workers))
        ]
        self.processes = self.everyone[:1]
        self.ranks = [Endpoint(self.processes[0].port, rank) for rank in range(2)]

    def __exit__(self, *exception):
        for process in self.everyone:
            process.stop()


class Adapted(Endpoint):
    def open(self, path, body=None, **options):
        return super().open(path, body and {**body, "model": "adapted"}, **options)


def flags_of(case, folder):
    return [*COMMON, *QUICK, *(flag.replace("FOLDER", str(folder)) for flag in case.flags)]


@pytest.fixture(scope="module")
def families(trained):
    return trained("LL_EP_TEST_FAMILIES", make_families)


@pytest.fixture(scope="module")
def start(families, tmp_path_factory):
    logs, started = tmp_path_factory.mktemp("family-logs", numbered=False), {}

    def start(name):
        if name not in started:
            case = CASES[name]
            model, flags = str(families / case.model), flags_of(case, families)
            single = Deployment(model, flags, Placement(1, True), logs, f"{name}-single")
            flags += [*case.own_flags, *FLAG]
            place = (Workers, case.workers) if case.workers else (Deployment, Placement(2, True))
            pair = place[0](model, flags, place[1], logs, name)
            started[name] = stack.enter_context(single), stack.enter_context(pair)
        return started[name]

    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in {
            **ENVIRONMENT,
            **OWN_ENVIRONMENT,
            "LL_EP_TEST_STOP_FILE": str(logs / "stop"),
        }.items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", str(commands.ROOT), prepend=os.pathsep)
        yield start


@pytest.fixture
def servers(start, request, name):
    """Those of the next few tests start too, since a start takes far longer than a test."""
    items = [item for item in request.session.items if item.module is request.module]
    for item in items[items.index(request.node) :][:STARTED_TOGETHER]:
        start(item.callspec.params["name"])
    single, pair = start(name)
    with single, pair:
        yield up(single), up(pair)


def answers_of(ranks, prompts):
    return [answer for load in run_loads(ranks, prompts).values() for answer in load]


def stop_rank_1_in_a_step(pair, prompt):
    def stop(answer):
        if len(answer.tokens) == 8:
            Path(os.environ["LL_EP_TEST_STOP_FILE"]).touch()

    with ThreadPoolExecutor(1) as thread:
        request = thread.submit(pair.ranks[0].complete, prompt, CONTEXT // 2, stop)
        mask = await_status(pair.ranks[0], "unhealthy")["mask"]
        pair.__exit__()
    assert mask == [0, 1] and request.exception()


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_tokens_of_a_single_server(servers, name):
    single, pair = servers
    prompts = Prompts.tokenised(single.ranks[0], PROMPTS, CONTEXT, NEW_TOKENS)
    expected = answers_of(single.ranks, prompts)
    assert_agree(answers_of(pair.ranks, prompts), expected)
    assert "ll_ep carries the MoE traffic: cuda backend" in pair.processes[0].printed()
    if name == "lora":
        ours, theirs = (
            answers_of([Adapted(*rank) for rank in each.ranks], prompts) for each in (pair, single)
        )
        assert_agree(ours, theirs)
        assert [each.tokens for each in theirs] != [each.tokens for each in expected]
    if name == "eplb":
        assert re.search(r"Rearranged experts +in ", pair.processes[0].printed())
        assert_agree(answers_of(pair.ranks, prompts), expected)
    if name == "masking":
        stop_rank_1_in_a_step(pair, prompts.short[0])
