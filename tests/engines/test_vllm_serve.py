"""Real `vllm serve --ep-backend ll_ep` with two data-parallel ranks, against a single server."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import pytest
import torch

pytest.importorskip("vllm")

from .vllm_models import VOCABULARY, free_port, save_model

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

CHUNK, NEW_TOKENS, START_TIMEOUT_S, RECOVERY_TIMEOUT_S = 64, 12, 600, 20
TIE = 0.13  # Four steps of BF16 at the size of these logits.
MODELS = {"bf16": (2048, False), "fp8": (2048, True), "hidden-2880": (2880, False)}
OVERLAP = ["--enable-dbo", "--dbo-decode-token-threshold", "2"]
TOLERANT = [
    "--enable-fault-tolerance",
    "--cpu-distributed-timeout-seconds",
    "6",
    "--additional-config",
    '{"ep_timeout_s":12}',
]
BATCHED = ["--moe-backend", "batched_triton"]
# A model, the options beside the flag, and the class that must have been chosen.
SETUPS = {
    "token-major": ("bf16", [], "LlEpTokenMajor"),
    "token-major-overlap": ("bf16", OVERLAP, "LlEpTokenMajor"),
    "expert-major": ("bf16", BATCHED, "LlEpExpertMajor"),
    "expert-major-overlap": ("bf16", BATCHED + OVERLAP, "LlEpExpertMajor"),
    "token-major-fp8": ("fp8", [], "LlEpTokenMajor"),
    "expert-major-fp8": ("fp8", ["--additional-config", '{"ep_layout":"expert"}'], "LlEpExpertMajor"),
    "redundant-experts": (
        "bf16",
        ["--enable-eplb", "--eplb-config", '{"num_redundant_experts":2}'],
        "LlEpTokenMajor",
    ),
    "hidden-2880": ("hidden-2880", [], "LlEpTokenMajor"),
    "fault-tolerance": ("bf16", TOLERANT, "LlEpTokenMajor"),
}
COMMON = (
    f"--host 127.0.0.1 --skip-tokenizer-init --attention-backend TRITON_ATTN --max-model-len 256 "
    f"--max-num-seqs 8 --max-num-batched-tokens {CHUNK} --no-enable-prefix-caching "
    "--gpu-memory-utilization 0.02 "
    '--kv-cache-memory-bytes 50000000 -cc {"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}'
)
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}


class Server:
    def __init__(self, model, log, options=(), rank=0):
        self.log, self.port = log, free_port()
        command = [
            sys.executable,
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            model,
            "--port",
            str(self.port),
        ]
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        own = {"NCCL_HOSTID": f"rank{rank}", "CUDA_VISIBLE_DEVICES": str(rank % torch.cuda.device_count())}
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, *COMMON.split(), *options],
                env={**os.environ, **ENVIRONMENT, **own},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def is_up(self):
        assert self.process.poll() is None, self.log.read_text()[-6000:]
        return "Application startup complete" in self.log.read_text()

    def complete(self, prompts):
        body = {
            "prompt": prompts,
            "max_tokens": NEW_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 5,
        }
        answer = self.ask(
            "completions", {**body, "return_token_ids": True, "return_tokens_as_token_ids": True}
        )
        return sorted(answer["choices"], key=lambda choice: choice["index"])

    def ask(self, path, body=None):
        data = body and json.dumps(body).encode()
        request = Request(
            f"http://127.0.0.1:{self.port}/v1/{path}", data, {"Content-Type": "application/json"}
        )
        with urlopen(request, timeout=120) as response:
            return json.load(response)

    def await_status(self, status):
        deadline = time.monotonic() + RECOVERY_TIMEOUT_S
        while (engine := self.ask("fault_tolerance/status")["engines"][0])["status"] != status:
            assert time.monotonic() < deadline, f"{engine}\n{self.log.read_text()[-6000:]}"
            time.sleep(0.2)
        return engine


@pytest.fixture(scope="module")
def servers(request, tmp_path_factory):
    """Those of all selected tests start together, since a start takes far longer than a test."""
    folder = tmp_path_factory.mktemp("vllm")
    selected = [
        item.callspec.params["setup"] for item in request.session.items if item.module is request.module
    ]
    singles, pairs = {}, {name: [] for name in selected}
    with contextlib.ExitStack() as running:

        def start(*arguments):
            server = Server(*arguments)
            running.callback(server.stop)
            return server

        for name in selected:
            model, options, _ = SETUPS[name]
            if model not in singles:
                singles[model] = start(save_model(folder / model, *MODELS[model]), folder / f"{model}.log")
            parallel = (
                "--ep-backend ll_ep --data-parallel-size 2 --data-parallel-address 127.0.0.1 "
                f"--data-parallel-rpc-port {free_port()} --data-parallel-rank"
            ).split()
            for rank in range(2):
                log = folder / f"{name}-{rank}.log"
                pairs[name].append(start(folder / model, log, [*options, *parallel, str(rank)], rank))
        yield singles, pairs


def assert_same_greedy_tokens(answers, expected):
    for ours, theirs in zip(answers, expected, strict=True):
        assert len(ours["token_ids"]) == NEW_TOKENS
        steps = zip(ours["token_ids"], theirs["token_ids"], theirs["logprobs"]["top_logprobs"], strict=True)
        for token, expected_token, best in steps:
            if token != expected_token:  # From here on the two have different contexts.
                assert best[f"token_id:{expected_token}"] - best.get(f"token_id:{token}", -torch.inf) < TIE
                break


def stall_and_retry(pair, prompts):
    """The buffers are reset under graphs that were captured before."""
    os.killpg(pair[1].process.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(pair[0].complete, prompts)  # vLLM aborts it.
        assert len(pair[0].await_status("unhealthy")["mask"]) == 2
    os.killpg(pair[1].process.pid, signal.SIGCONT)
    pair[1].await_status("unhealthy")
    for server in pair:
        server.ask("fault_tolerance/apply", {"instruction": "retry", "request_id": "first"})
    for server in pair:
        server.await_status("healthy")


@pytest.mark.parametrize("setup", SETUPS)
def test_two_ranks_give_the_tokens_of_a_single_server(servers, setup):
    model, _, expected_class = SETUPS[setup]
    single, pair = servers[0][model], servers[1][setup]
    deadline = time.monotonic() + START_TIMEOUT_S
    while not all([server.is_up() for server in (single, *pair)]):
        assert time.monotonic() < deadline, pair[0].log.read_text()[-6000:]
        time.sleep(0.5)

    choose = random.Random(0)
    long, *short = [[choose.randrange(VOCABULARY) for _ in range(n)] for n in (2 * CHUNK + 22, *range(3, 11))]
    for server, prompts in ((pair[0], [long]), (pair[1], short[:1])):  # The other rank is idle.
        assert_same_greedy_tokens(server.complete(prompts), single.complete(prompts))
    if setup == "fault-tolerance":
        stall_and_retry(pair, short[:1])
    batches = (short[:4], short[4:])
    with ThreadPoolExecutor(2) as threads:
        for answers, prompts in zip(list(threads.map(Server.complete, pair, batches)), batches, strict=True):
            assert_same_greedy_tokens(answers, single.complete(prompts))

    logs = [server.log.read_text() for server in pair]
    assert all("ll_ep carries the MoE traffic: cuda backend" in log for log in logs)
    assert f"Using {expected_class}" in logs[0]
    assert "Capturing CUDA graphs" in logs[0]
    assert "ll_ep carries" not in single.log.read_text()
    for server in pair:
        server.stop()
