"""Real vLLM with two data-parallel ranks and a trained model, against a single server."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

pytest.importorskip("vllm")

from ll_ep.tools.compare.client import Answer, ServerError
from ll_ep.tools.compare.loads import BESIDE_LONG, LONG, PROMPTS, TOGETHER, Prompts, run_loads
from ll_ep.tools.compare.servers import ON_LOOPBACK, Deployment, Placement, free_port
from ll_ep.tools.engine_size import engine_sizes
from ll_ep.tools.models import find_model
from ll_ep.tools.world import sharing_a_gpu

from ..harness import commands
from ..harness.metrics import samples_of
from .answers import assert_agree

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]

LONG_PROMPT, NEW_TOKENS, START_TIMEOUT_S, RECOVERY_TIMEOUT_S = 8192, 32, 900, 20
STARTED_TOGETHER = 6  # Tests. Each of their servers takes up to 3 GiB of the GPU.
# So that many servers fit on one GPU, and need no kernels but vLLM's own.
COMMON = ["--attention-backend", "TRITON_ATTN", "--kv-cache-memory-bytes", "200000000"]
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
QUICK = ["--max-num-seqs", "8", "-cc", '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}']
OVERLAP = ["--enable-dbo", "--dbo-decode-token-threshold", "2", "--dbo-prefill-token-threshold", "2"]
TOLERANT = ["--enable-fault-tolerance", "--cpu-distributed-timeout-seconds", "20"]
STOPPING = ["--worker-extension-cls", "tests.engines.stopping_worker.Stopping"]
EXPERT_MAJOR = ["--additional-config", '{"ep_layout":"expert"}']
TOKEN_MAJOR = ["--additional-config", '{"ep_layout":"token"}']
TRITON = "token-major layout with TritonExperts .* normal mode with TritonExperts"
MASKED = "expert-major layout with BatchedDeepGemmExperts .* normal mode with TritonOrDeepGemmExperts"
BATCHED = "expert-major layout with BatchedTritonExperts .* normal mode with TritonExperts"


# A folder, and the flags that the single server gets too.
MODELS = {
    "bf16": ("bf16", []),
    "fp8": ("fp8", []),
    "half": ("half", QUICK),
    "hidden-2880": ("hidden-2880", QUICK),
    "fp16": ("bf16", [*QUICK, "--dtype", "float16"]),
    "online-fp8": ("bf16", [*QUICK, "--quantization", "fp8"]),
}


class Setup(NamedTuple):
    model: str
    flags: list[str]
    logged: str


SETUPS = {
    "bf16": Setup("bf16", [], TRITON),
    "bf16-overlap": Setup("bf16", OVERLAP, TRITON),
    "fp8": Setup("fp8", [], MASKED),
    "fp8-overlap": Setup("fp8", OVERLAP, MASKED),
    "batched-triton": Setup("bf16", [*QUICK, "--moe-backend", "batched_triton"], BATCHED),
    "asked-expert-major": Setup("bf16", [*QUICK, *OVERLAP, *EXPERT_MAJOR], BATCHED),
    "asked-token-major": Setup("fp8", [*QUICK, *TOKEN_MAJOR], "token-major layout with Triton"),
    "redundant-experts": Setup(
        "bf16", [*QUICK, "--enable-eplb", "--eplb-config", '{"num_redundant_experts":2}'], TRITON
    ),
    "hidden-2880": Setup("hidden-2880", [], TRITON),
    "fp16": Setup("fp16", [], TRITON),
    "online-fp8": Setup("online-fp8", [], "token-major layout"),
    "fault-tolerance": Setup("bf16", [*QUICK, *TOLERANT], "token-major .* go in chunks"),
}
# The model, and the flags of `ll-ep compare`.
COMPARISONS = {
    "bf16-single": ("bf16", ["--single"]),
    "fp8-overlap-single": ("fp8", ["--single", f"--with-flag={' '.join(OVERLAP)}"]),
    "bf16-two-ranks": ("bf16", []),
}


class Running:
    """The servers of the next few tests start together, since a start takes far longer than a test."""

    def __init__(self, models, logs, stack):
        self.models, self.logs, self.stack = models, logs, stack
        self.deploy = functools.cache(self.deploy)
        self.expected = functools.cache(self.expected)
        self.started = {}

    def deploy(self, name, model, *flags, ranks=2):
        folder, own_flags = MODELS[model]
        flags = [*COMMON, *own_flags, *flags, *(["--ep-backend", "ll_ep"] if ranks > 1 else [])]
        deployment = Deployment(str(self.models / folder), flags, Placement(ranks, True), self.logs, name)
        return self.stack.enter_context(deployment)

    def single(self, model):
        return self.deploy(f"single-{model}", model, ranks=1)

    def expected(self, model):
        single = up(self.single(model))
        prompts = Prompts.tokenised(single.ranks[0], PROMPTS, LONG_PROMPT, NEW_TOKENS)
        return prompts, run_loads(single.ranks, prompts)

    def start(self, test, setup=None, comparison=None):
        if setup:
            self.single(SETUPS[setup].model)
            return self.deploy(setup, SETUPS[setup].model, *SETUPS[setup].flags)
        if comparison:
            model, flags = COMPARISONS[comparison]
            flags = ["--ranks", 2, "--tokens", NEW_TOKENS, "--logs", self.logs / comparison, *flags, *COMMON]
            return self._own(commands.start("compare", self.models / model, *flags))
        self.single("bf16")
        if test is test_a_rank_s_missing_experts_would_be_noticed:
            return self.single("half")
        if test is test_the_llm_class:
            port = free_port()
            return [self._start_offline_rank(rank, port) for rank in range(2)]
        return self.deploy("stopped", "bf16", *QUICK, *STOPPING, "--additional-config", '{"ep_timeout_s":20}')

    def _start_offline_rank(self, rank, port):
        place = {"SIZE": 2, "RANK": rank, "RANK_LOCAL": 0, "MASTER_IP": "127.0.0.1", "MASTER_PORT": port}
        own = {f"VLLM_DP_{name}": str(value) for name, value in place.items()}
        arguments = [self.models / "bf16", str(NEW_TOKENS), self.logs / f"offline-{rank}.json"]
        with (self.logs / f"offline-{rank}.log").open("w") as log:
            command = [sys.executable, "-m", "tests.engines.offline_rank", *arguments]
            environment = {**os.environ, **ON_LOOPBACK, **sharing_a_gpu(rank), **own}
            return self._own(
                subprocess.Popen(command, cwd=commands.ROOT, env=environment, stdout=log, stderr=log)
            )

    def _own(self, process):
        self.stack.callback(process.terminate)
        return process


@pytest.fixture(scope="module")
def running(request, models, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        running = Running(models, tmp_path_factory.mktemp("logs", numbered=False), stack)
        patch.setenv("LL_EP_TEST_STOP_FILE", str(running.logs / "stop"))
        patch.setenv("PYTHONPATH", str(commands.ROOT), prepend=os.pathsep)
        yield running


@pytest.fixture
def started(running, request):
    items = [item for item in request.session.items if item.module is request.module]
    for item in items[items.index(request.node) :][:STARTED_TOGETHER]:
        if item not in running.started and "started" in item.fixturenames:
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            running.started[item] = running.start(item.function, **parameters)
    yield (started := running.started[request.node])
    if isinstance(started, Deployment):
        started.__exit__()


def up(deployment):
    deployment.wait_until_up(START_TIMEOUT_S)
    return deployment


def assert_loads_agree(running, model, deployment):
    prompts, expected = running.expected(model)
    answers = run_loads(up(deployment).ranks, prompts)
    assert_agree(*([answer for load in side.values() for answer in load] for side in (answers, expected)))
    return answers


def steps_so_far(rank):
    with rank.open("/metrics") as response:
        return float(
            re.search(r"^vllm:iteration_tokens_total_count\S* (.*)", response.read().decode(), re.M)[1]
        )


def await_status(rank, status):
    deadline = time.monotonic() + RECOVERY_TIMEOUT_S + 20
    while (engine := rank.ask("/v1/fault_tolerance/status")["engines"][0])["status"] != status:
        assert time.monotonic() < deadline, engine
        time.sleep(0.2)
    return engine


def stall_and_retry(pair, prompt):
    """The buffers are reset under graphs that were captured before."""
    pair.processes[1].send(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(pair.ranks[0].complete, prompt, NEW_TOKENS)  # vLLM aborts it.
        assert len(await_status(pair.ranks[0], "unhealthy")["mask"]) == 2
    pair.processes[1].send(signal.SIGCONT)
    await_status(pair.ranks[1], "unhealthy")
    for rank in pair.ranks:
        rank.ask("/v1/fault_tolerance/apply", {"instruction": "retry", "request_id": "first"})
    for rank in pair.ranks:
        await_status(rank, "healthy")


def test_the_model_has_learnt_and_routes_unevenly(models):
    figures = json.loads((models / "figures.json").read_text())
    assert figures["loss"] < 0.6 * figures["chance"]
    assert max(figures["busiest_over_mean"]) > 1.5


@pytest.mark.parametrize("setup", SETUPS)
def test_two_ranks_give_the_tokens_of_a_single_server(running, started, setup):
    model, flags, logged = SETUPS[setup]
    answers = assert_loads_agree(running, model, started)
    (prefilled,), (decoded,) = answers[LONG], answers[BESIDE_LONG]
    assert decoded.arrivals[0] < prefilled.asked_at and prefilled.arrivals[0] < decoded.arrivals[-1]

    prompts = running.expected(model)[0]
    before = steps_so_far(started.ranks[0])
    started.ranks[0].complete(prompts.long, 1)
    time.sleep(2.5)  # The server counts a step after it has sent the answer, and ll_ep's metrics lag.
    assert (len(prompts.long), steps_so_far(started.ranks[0]) - before) == (LONG_PROMPT, 1)

    with started.ranks[0].open("/metrics") as response:
        value = samples_of(response.read().decode())
    for buffer in ("decode", "prefill")[: 1 if setup == "fault-tolerance" else 2]:
        labels = {"buffer": buffer, "rank": 0, "layer": 0}
        assert sum(value("expert_tokens_total", **labels, expert=expert) for expert in range(4)) > 0

    log = started.processes[0].printed()
    assert "ll_ep carries the MoE traffic: cuda backend" in log and re.search(logged, log)
    shape = find_model(str(running.models / MODELS[model][0]))
    if setup != "redundant-experts":
        plan = engine_sizes("vllm", shape, 256, 2, 2, shrink=setup == "fault-tolerance")
        assert sum(map(int, re.findall(r"cuda backend, (\d+) MiB", log))) << 20 == plan["total"]
    assert "max_num_batched_tokens=8192" in log and "Graph capturing finished" in log
    assert ("torch.compile took" in log and "PIECEWISE" in log) == (
        QUICK[-1] not in [*flags, *MODELS[model][1]]
    )
    assert "ll_ep carries" not in running.single(model).processes[0].printed()
    if setup == "fault-tolerance":
        stall_and_retry(started, prompts.short[0])
        assert_loads_agree(running, model, started)


def test_a_rank_s_missing_experts_would_be_noticed(running, started):
    with pytest.raises(AssertionError, match="parted by"):
        assert_loads_agree(running, "bf16", started)


@pytest.mark.parametrize("comparison", COMPARISONS)
def test_the_compare_command(started, comparison):
    started.wait(START_TIMEOUT_S)
    printed = commands.finish(started)[0]
    print(printed)
    assert "the long prompt 8,192" in printed and printed.endswith("The answers agree.\n")


def test_the_llm_class(running, started):
    for rank, process in enumerate(started):
        status, log = process.wait(START_TIMEOUT_S), (running.logs / f"offline-{rank}.log").read_text()
        assert status == 0 and "ll_ep carries the MoE traffic: cuda backend" in log, log[-6000:]
        found = json.loads((running.logs / f"offline-{rank}.json").read_text())
        answers = [Answer(0, tokens, list(map(dict, candidates))) for tokens, candidates in found]
        assert_agree(answers, running.expected("bf16")[1][TOGETHER])


def test_a_rank_that_stops_in_a_decode_step_is_named_to_clients(running, started):
    prompt, seen = running.expected("bf16")[0].short[0], []

    def stop_the_other_rank(answer):
        seen[:] = [answer]
        if len(answer.tokens) == 8:
            (running.logs / "stop").touch()

    with pytest.raises(ServerError, match=r"heard nothing within timeout_s=20 from rank 1"):
        up(started).ranks[0].complete(prompt, 1000, stop_the_other_rank)
    assert 8 <= len(seen[0].tokens) < 1000
    assert_agree(seen, [running.single("bf16").ranks[0].complete(prompt, len(seen[0].tokens))])
