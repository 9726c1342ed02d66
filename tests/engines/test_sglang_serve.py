"""SGLang's server with two ranks and a trained model, against a single server."""

import contextlib
import functools
import json
import time

import pytest
import transformers

pytest.importorskip("sglang")

from ll_ep.comm.rendezvous import LOOPBACK
from ll_ep.tools.compare.client import CANDIDATES, Answer, Endpoint
from ll_ep.tools.compare.loads import PROMPTS, Prompts, run_loads
from ll_ep.tools.compare.servers import Process, free_port
from ll_ep.tools.world import sharing_a_gpu

from ..harness.metrics import samples_of
from .answers import assert_agree

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]

LONG_PROMPT, NEW_TOKENS, START_TIMEOUT_S = 2048, 32, 900
# So that many servers fit on one GPU, and need few of SGLang's kernel packages.
COMMON = (
    "--attention-backend triton --sampling-backend pytorch --max-total-tokens 20000 "
    "--cuda-graph-max-bs-prefill 16 "
    "--max-running-requests 16 --cuda-graph-max-bs-decode 8 --disable-radix-cache --disable-custom-all-reduce"
)
ENVIRONMENT = {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
# SGLang gives each rank of a machine its own GPU, so each of these stands for a machine.
PAIR = "--ep-backend ll_ep --tp-size 2 --attn-dp-size 2 --nnodes 2 --enable-metrics"
SETUPS = {"plain": "", "two-batch-overlap": "--enable-two-batch-overlap"}


class Server(Process):
    engine, command = "SGLang", ("sglang.launch_server", "--model-path")


class Rank(Endpoint):
    def complete(self, prompt, tokens, on_token=lambda _: None):
        body = {
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True},
            "return_logprob": True,
            "top_logprobs_num": CANDIDATES,
            "routed_dp_rank": self.rank,
            "stream": True,
        }
        answer = Answer(time.perf_counter())
        with self.open("/generate", body) as response:
            for line in filter(lambda line: line.startswith(b"data: {"), response):
                so_far = json.loads(line.removeprefix(b"data: "))["meta_info"]
                answer.tokens = [token for _, token, _ in so_far["output_token_logprobs"]]
                answer.candidates = [
                    {token: value for value, token, _ in place} for place in so_far["output_top_logprobs"]
                ]
                on_token(answer)
        assert len(answer.tokens) == tokens
        return answer


@pytest.fixture(scope="module")
def servers(models, tmp_path_factory):
    """They start together, since a start takes far longer than a test."""
    logs = tmp_path_factory.mktemp("sglang-logs", numbered=False)
    with contextlib.ExitStack() as stack:

        def start(name, flags="", rank=0):
            server = Server(
                str(models / "bf16"),
                f"{COMMON} {flags}".split(),
                ENVIRONMENT | sharing_a_gpu(rank),
                logs / f"{name}-{rank}.log",
            )
            stack.callback(server.stop)
            return server

        pairs = {
            name: f"{flags} {PAIR} --dist-init-addr {LOOPBACK}:{free_port()} --node-rank"
            for name, flags in SETUPS.items()
        }
        started = {name: [start(name, f"{flags} 1", 1)] for name, flags in pairs.items()}
        started["single"] = [start("single")]
        # The second rank insists that the first one's ports are free, and then logs its arguments.
        for name, flags in pairs.items():
            (second,) = started[name]
            wait_until(lambda server: server.is_up() or "server_args=" in server.printed(), second)
            started[name].insert(0, start(name, f"{flags} 0"))
        yield started


def wait_until(holds, *servers):
    deadline = time.monotonic() + START_TIMEOUT_S
    while not all([holds(server) for server in servers]):
        assert time.monotonic() < deadline, servers[0].printed()[-6000:]
        time.sleep(0.2)
    return servers[0]


@functools.cache
def answers_of(model, *ranks):
    short = transformers.AutoTokenizer.from_pretrained(model)(list(PROMPTS))["input_ids"]
    prompts = Prompts.repeating(short, LONG_PROMPT, NEW_TOKENS)
    return [answer for load in run_loads(ranks, prompts).values() for answer in load]


@pytest.mark.parametrize("setup", SETUPS)
def test_two_ranks_give_the_tokens_of_a_single_server(models, servers, setup):
    expected = answers_of(models / "bf16", Rank(wait_until(Server.is_up, *servers["single"]).port))
    first = wait_until(Server.is_up, *servers[setup])
    assert_agree(answers_of(models / "bf16", *(Rank(first.port, rank) for rank in range(2))), expected)
    assert "ll_ep carries the expert traffic: cuda backend" in first.printed()

    time.sleep(2.5)  # ll_ep's metrics lag.
    with Endpoint(first.port).open("/metrics") as response:
        value = samples_of(response.read().decode())
    for buffer in ("decode", "prefill"):
        labels = {"buffer": buffer, "rank": 0, "layer": 0}
        assert sum(value("expert_tokens_total", **labels, expert=expert) for expert in range(4)) > 0
