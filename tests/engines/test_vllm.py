"""The vLLM plugin on the CPU, with vLLM's own parser, configuration, groups and modular kernel."""

import inspect
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
    pytest.skip("needs vLLM with VLLM_TARGET_DEVICE=cpu, as .ci/engines sets up", allow_module_level=True)
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # With this, vLLM accepts a Triton that finds no device.

from ll_ep_vllm import patches
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, get_dp_group, init_distributed_environment
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import all2all_utils, modular_kernel
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import NaiveBatchedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.fault_tolerance.utils import FaultToleranceRequest

from .vllm_models import EXPERTS, TOPK, free_port, make_config

HIDDEN, INTERMEDIATE, CAP = 2880, 32, 16
FLAG = ["--ep-backend", "ll_ep", "--data-parallel-size", "2"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_config(HIDDEN).save_pretrained(folder)
    return str(folder)


def configure(model, *flags):
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    args = parser.parse_args(["serve", model, "--skip-tokenizer-init", *flags])
    args.model = model
    return AsyncEngineArgs.from_cli_args(args).create_engine_config()


def test_the_flag_turns_on_what_it_needs(model):
    config = configure(model, *FLAG, "--additional-config", '{"mine": 1}')
    assert config.parallel_config.enable_expert_parallel
    assert config.additional_config == {"mine": 1, "ep_backend": "ll_ep"}


def test_the_python_equivalent(model):
    """LLM(...) hands its keywords to EngineArgs."""
    options = {
        "skip_tokenizer_init": True,
        "data_parallel_size": 2,
        "additional_config": {"ep_backend": "ll_ep"},
    }
    assert EngineArgs(model, **options).create_engine_config().parallel_config.enable_expert_parallel


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (FLAG[:2], "pass --data-parallel-size 2"),
        ([*FLAG, "--all2all-backend", "nixl_ep"], "pass only one"),
        ([*FLAG, "--additional-config", '{"ep_layout": "row"}'], "pass one of"),
        ([*FLAG, "--additional-config", '{"ep_timeout_s": "9"}'], "pass a positive number"),
        ([*FLAG, "--enable-lora"], "does not support --enable-lora"),
        ([*FLAG, "--dtype", "float32"], "pass --dtype bfloat16"),
    ],
)
def test_what_cannot_work_is_refused(model, flags, remedy):
    with pytest.raises(ValueError, match=remedy):
        configure(model, *flags)


def test_a_missing_seam_stops_only_the_flag(model, monkeypatch):
    configure(model)  # vLLM itself imports that name on the way.
    monkeypatch.delattr(all2all_utils, "maybe_make_prepare_finalize")
    with pytest.raises(ValueError, match=r"install vLLM 0\.35"):
        configure(model, *FLAG)
    assert not configure(model).parallel_config.enable_expert_parallel


@pytest.mark.parametrize("seam", ["from_cli_args", "create_engine_config"])
def test_a_missing_seam_of_the_arguments_still_leaves_a_flag_that_explains(seam, monkeypatch, capsys):
    patches.offer_backend()
    for name in ("add_cli_args", "from_cli_args", "create_engine_config"):  # As before the plugin loaded.
        ours = vars(EngineArgs)[name]
        theirs = inspect.unwrap(getattr(ours, "__func__", ours))
        monkeypatch.setattr(EngineArgs, name, theirs if inspect.isfunction(ours) else type(ours)(theirs))
    monkeypatch.delattr(EngineArgs, seam)
    monkeypatch.setattr(DeviceCommunicatorBase, "__init__", DeviceCommunicatorBase.__init__)
    patches.offer_backend.__wrapped__()
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    assert parser.parse_args([]).ep_backend is None
    with pytest.raises(SystemExit):
        parser.parse_args(FLAG)
    assert re.search(rf"{seam}.*install vLLM 0\.35", capsys.readouterr().err)


def test_unselected_it_changes_nothing_and_imports_nothing(model):
    script = (
        f"import sys, torch, {__name__} as t; c = t.configure(sys.argv[1], '--data-parallel-size', '2')\n"
        "print(c.parallel_config.all2all_backend, c.additional_config, 'll_ep_vllm' in sys.modules,"
        " 'll_ep' in sys.modules, torch.cuda.is_initialized())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, model], text=True)
    assert printed.splitlines()[-1] == "allgather_reducescatter {} True False False"


def expert(x, w1, w2):
    gate, up = (x @ w1.T).chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up) @ w2.T


class BatchedExperts(NaiveBatchedExperts):
    """An expert kernel in plain torch, since all of vLLM's own need a GPU."""

    def apply(self, output, hidden_states, w1, w2, expert_tokens_meta, **_):
        for index, count in enumerate(expert_tokens_meta.expert_num_tokens.tolist()):
            output[index, :count] = expert(hidden_states[index, :count], w1[index], w2[index])


class TokenExperts(NaiveBatchedExperts):
    """The same for the other layout."""

    @staticmethod
    def activation_format():
        return modular_kernel.FusedMoEActivationFormat.Standard

    def workspace_shapes(self, tokens, intermediate, hidden, topk, *_):
        return (1,), (1,), (tokens, hidden)

    def finalize_weight_and_reduce_impl(self):
        return TopKWeightAndReduceNoOP()

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
        output.zero_()
        for index in range(len(w1)):
            token, k = (expert_map[topk_ids] == index).nonzero(as_tuple=True)
            output[token] += expert(hidden_states[token], w1[index], w2[index]) * topk_weights[token, k, None]


def make_layer(config, rank, moe_backend):
    """The kernel as vLLM assembles it, and its expert map."""
    moe = moe_config.FusedMoEConfig(
        num_experts=EXPERTS,
        experts_per_token=TOPK,
        hidden_dim=HIDDEN,
        intermediate_size=INTERMEDIATE,
        num_local_experts=EXPERTS // 2,
        num_logical_experts=EXPERTS,
        activation=MoEActivation.SILU,
        device="cpu",
        routing_method=moe_config.RoutingMethodType.Default,
        moe_parallel_config=moe_config.FusedMoEParallelConfig.make(1, 1, 2, 1, config.parallel_config),
        in_dtype=torch.bfloat16,
        moe_backend=moe_backend,
        max_num_tokens=CAP,
    )
    assert (
        all2all_utils.maybe_roundup_layer_hidden_size(HIDDEN, moe.in_dtype, moe.moe_parallel_config) == HIDDEN
    )
    unquantised = moe_config.FUSED_MOE_UNQUANTIZED_CONFIG
    prepare_finalize = all2all_utils.maybe_make_prepare_finalize(moe, unquantised, allow_new_interface=True)
    batched = moe_backend == "batched_triton"
    assert type(prepare_finalize).__name__ == ("LlEpExpertMajor" if batched else "LlEpTokenMajor")
    experts = (
        BatchedExperts(moe, unquantised, CAP, 2) if batched else TokenExperts(moe, unquantised, None, None)
    )
    local = torch.arange(EXPERTS) - rank * EXPERTS // 2
    return modular_kernel.FusedMoEKernel(prepare_finalize, experts), local.where(
        local // (EXPERTS // 2) == 0, -1
    )


class Layer:
    """One rank's part of an MoE layer, whose weights are the same on every rank."""

    def __init__(self, config, rank, moe_backend):
        self.config, self.rank = config, rank
        self.kernel, self.expert_map = make_layer(config, rank, moe_backend)
        torch.manual_seed(0)
        self.w1 = (torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) * HIDDEN**-0.5).bfloat16()
        self.w2 = (torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) * INTERMEDIATE**-0.5).bfloat16()
        torch.manual_seed(1 + rank)

    def apply(self, x, weights, ids):
        w1, w2 = self.w1[self.expert_map >= 0], self.w2[self.expert_map >= 0]
        return self.kernel.apply(x, w1, w2, weights, ids, MoEActivation.SILU, EXPERTS, self.expert_map, False)

    def step(self, counts, alone=False):
        x = torch.randn(counts[self.rank], HIDDEN).bfloat16()
        weights, ids = torch.rand(len(x), EXPERTS).topk(TOPK)
        with set_forward_context(
            None, self.config, num_tokens=len(x), num_tokens_across_dp=torch.tensor(counts)
        ):
            out = self.apply(x, weights, ids)
        if alone:
            weights = weights * (self.expert_map[ids] >= 0)
        by_expert = torch.stack([expert(x, *each) for each in zip(self.w1, self.w2, strict=True)], dim=1)
        expected = (by_expert.float()[torch.arange(len(x))[:, None], ids] * weights[..., None]).sum(1)
        assert (out - expected).norm() < 0.01 * expected.norm()


@contextmanager
def joined(config, rank, port):
    """A layer in each layout."""
    parallel = config.parallel_config
    parallel.data_parallel_rank = parallel.data_parallel_index = rank
    parallel.data_parallel_master_ip, parallel._data_parallel_master_port_list = "127.0.0.1", [port]
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"tcp://127.0.0.1:{port}", rank, "gloo")
        ensure_model_parallel_initialized(1, 1)
        yield [Layer(config, rank, moe_backend) for moe_backend in ("auto", "batched_triton")]


def run_rank(rank, model, port):
    with joined(configure(model, *FLAG), rank, port) as layers:
        for layer in layers:
            for counts in ([CAP, 3], [1, 5]):
                layer.step(counts)

        # As after a graph replay: the fault is known, and no call has raised it.
        layer.apply(torch.ones(1, HIDDEN).bfloat16(), torch.ones(1, TOPK), torch.full((1, TOPK), EXPERTS))
        with pytest.raises(RuntimeError, match="skipped expert id"):
            all2all_utils.get_ep_all2all_manager().check_all()


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")


def test_the_modular_kernel_round_trips_over_two_ranks(model, loopback):
    torch.multiprocessing.spawn(run_rank, (model, free_port()), 2)


def lose_rank_0(rank, model, port, store_port):
    """Rank 0 stalls and is taken back. Then it dies, and with it the store that its group was made from."""
    import vllm.v1.worker.cpu.shm  # noqa: F401  # How vLLM's CPU worker lets the GPU's classes run.
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

    tolerant = ["--enable-fault-tolerance", "--data-parallel-rank", str(rank)]
    config = configure(model, *FLAG, *tolerant, "--additional-config", '{"ep_timeout_s": 2}')
    with joined(config, rank, port) as layers:
        worker = Worker(config, 0, 0, "")
        worker.model_runner = CPUModelRunner(config, torch.device("cpu"))
        assert worker.model_runner.check_ep_fault
        manager = all2all_utils.get_ep_all2all_manager()

        def command(instruction, **params):
            return worker.handle_ft_command(FaultToleranceRequest(instruction=instruction, params=params))

        def retry(name, dead):
            command(
                "retry",
                dp_master_ip="127.0.0.1",
                dp_group_rank=rank - len(dead),
                dp_group_size=2 - len(dead),
                recovery_round=name,
                recovery_store_port=store_port,
                dead_dp_ranks=dead,
            )
            torch.distributed.barrier(get_dp_group().cpu_group)  # The engines' vote.

        def steps(mask, is_fault):
            for layer in layers:
                layer.step([4, 6], alone=any(mask))
            manager.check_all()
            assert command("query_mask") == {"mask": mask}
            assert manager.query_fault().item() is is_fault

        torch.distributed.barrier(get_dp_group().cpu_group)
        steps([0, 0], is_fault=False)
        if rank == 1:
            steps([1, 0], is_fault=True)
        torch.distributed.barrier(get_dp_group().cpu_group)
        retry("stalled", dead=[])
        steps([0, 0], is_fault=False)
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        steps([1, 0], is_fault=True)
        retry("dead", dead=[0])
        steps([1, 0], is_fault=False)


def test_the_sentinel_recovers_from_a_stalled_rank_and_a_dead_one(model, loopback):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    arguments = (model, free_port(), store.port)
    context = torch.multiprocessing.get_context("spawn")
    processes = [context.Process(target=lose_rank_0, args=(rank, *arguments)) for rank in range(2)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
        assert [process.exitcode for process in processes] == [-signal.SIGKILL, 0]
    finally:
        for process in processes:
            process.kill()
