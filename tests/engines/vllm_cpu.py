"""vLLM's own parser, configuration, groups and modular kernel on the CPU, with experts in plain torch."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
    pytest.skip("needs vLLM with VLLM_TARGET_DEVICE=cpu, as .ci/engines sets up", allow_module_level=True)
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # With this, vLLM accepts a Triton that finds no device.
os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")

from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import all2all_utils, modular_kernel
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import NaiveBatchedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

EXPERTS, TOPK, HIDDEN, INTERMEDIATE, CAP, STEP = 8, 4, 2880, 32, 16, 8192
FLAG = ["--ep-backend", "ll_ep", "--data-parallel-size", "2"]


def arguments_of(model, *flags):
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    args = parser.parse_args(["serve", model, "--skip-tokenizer-init", *flags])
    args.model = model
    return AsyncEngineArgs.from_cli_args(args)


def configure(model, *flags):
    return arguments_of(model, *flags).create_engine_config(UsageContext.OPENAI_API_SERVER)


def make_moe(parallel, **changes):
    fields = {
        "num_experts": EXPERTS,
        "experts_per_token": TOPK,
        "hidden_dim": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_local_experts": EXPERTS // 2,
        "num_logical_experts": EXPERTS,
        "activation": MoEActivation.SILU,
        "device": "cpu",
        "routing_method": moe_config.RoutingMethodType.Default,
        "moe_parallel_config": parallel,
        "in_dtype": torch.bfloat16,
        "max_num_tokens": STEP,
    }
    return moe_config.FusedMoEConfig(**{**fields, **changes})


def expert(x, w1, w2):
    gate, up = (x @ w1.T).chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up) @ w2.T


rows_seen = []  # Of each call of an expert kernel.


class BatchedExperts(NaiveBatchedExperts):
    """All of vLLM's own kernels need a GPU."""

    def apply(self, output, hidden_states, w1, w2, expert_tokens_meta, **_):
        rows_seen.append(hidden_states.shape[:-1])
        for index, count in enumerate(expert_tokens_meta.expert_num_tokens.tolist()):
            output[index, :count] = expert(hidden_states[index, :count], w1[index], w2[index])


class TokenExperts(NaiveBatchedExperts):
    """The same for the other layout. Like many of vLLM's, it does not know the id -1."""

    _lora_context = None  # With one, adapter n multiplies its tokens' outputs by n + 2.

    def __init__(self, moe, quant_config):
        super().__init__(moe, quant_config, None, None)

    @staticmethod
    def activation_format():
        return modular_kernel.FusedMoEActivationFormat.Standard

    def workspace_shapes(self, tokens, intermediate, hidden, topk, *_):
        return (1,), (1,), (tokens, hidden)

    def finalize_weight_and_reduce_impl(self):
        return TopKWeightAndReduceNoOP()

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
        rows_seen.append(hidden_states.shape[:-1])
        assert topk_ids.min() >= 0
        output.zero_()
        for index in range(len(w1)):
            token, k = (expert_map[topk_ids] == index).nonzero(as_tuple=True)
            output[token] += expert(hidden_states[token], w1[index], w2[index]) * topk_weights[token, k, None]
        if self._lora_context:
            assert topk_ids.shape == topk_weights.shape == (len(output), TOPK)
            output *= self._lora_context.local_token_lora_mapping[:, None] + 2


class Layer:
    """One rank's part of an MoE layer as vLLM assembles it. The weights are the same on every rank."""

    def __init__(self, config, rank, batched, sp_size=1, has_lora=False):
        self.config, self.rank, self.sp_size = config, rank, sp_size
        parallel = moe_config.FusedMoEParallelConfig.make(1, 1, 2, sp_size, config.parallel_config)
        moe = make_moe(
            parallel, moe_backend="batched_triton" if batched else "auto", is_lora_enabled=has_lora
        )
        assert all2all_utils.maybe_roundup_layer_hidden_size(HIDDEN, moe.in_dtype, parallel) == HIDDEN
        unquantised = moe_config.FUSED_MOE_UNQUANTIZED_CONFIG
        mover = all2all_utils.maybe_make_prepare_finalize(moe, unquantised, allow_new_interface=True)
        assert type(mover).__name__ == ("LlEpExpertMajor" if batched else "LlEpTokenMajor")
        sizes = (mover.max_num_tokens_per_rank(), 2) if batched else ()
        experts = (BatchedExperts if batched else TokenExperts)(moe, unquantised, *sizes)
        self.kernel = modular_kernel.FusedMoEKernel(mover, experts)
        local = torch.arange(EXPERTS) - rank * EXPERTS // 2
        self.expert_map = local.where(local // (EXPERTS // 2) == 0, -1)
        torch.manual_seed(0)
        self.w1 = (torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) * HIDDEN**-0.5).bfloat16()
        self.w2 = (torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) * INTERMEDIATE**-0.5).bfloat16()
        torch.manual_seed(1 + rank)
        self.adapters = torch.randint(-1, 3 if has_lora else 0, (STEP,), dtype=torch.int32)
        if has_lora:
            meta = SimpleNamespace(token_lora_mapping=self.adapters)
            experts._lora_context = SimpleNamespace(punica_wrapper=SimpleNamespace(token_mapping_meta=meta))

    def apply(self, x, weights, ids, **shared):
        w1, w2 = self.w1[self.expert_map >= 0], self.w2[self.expert_map >= 0]
        activation = MoEActivation.SILU
        return self.kernel.apply(
            x, w1, w2, weights, ids, activation, EXPERTS, self.expert_map, False, **shared
        )

    def check(self, tokens, alone=False, has_shared_experts=True, first_token=0):
        x = torch.randn(tokens, HIDDEN).bfloat16()
        weights, ids = torch.rand(len(x), EXPERTS).topk(TOPK)
        ids[1:2] = -1  # As vLLM marks its padding.
        shared_inputs = []
        shared = {"shared_experts": lambda given, _: shared_inputs.append(given), "shared_experts_input": x}
        out = self.apply(x, weights, ids, **(shared if has_shared_experts else {}))
        assert [given is x for given in shared_inputs] == [True] * has_shared_experts
        weights = weights * (ids >= 0) * ((self.expert_map[ids] >= 0) | (not alone))
        weights = weights * (self.adapters[first_token:][:tokens, None] + 2)
        by_expert = torch.stack([expert(x, *each) for each in zip(self.w1, self.w2, strict=True)], dim=1)
        expected = (by_expert.float()[torch.arange(len(x))[:, None], ids] * weights[..., None]).sum(1)
        assert ((out - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all()

    def step(self, batches, alone=False, has_shared_experts=True):
        """Returns the shape of the rows that each call of the experts got."""
        own = batches[self.rank]
        rows_seen.clear()
        with set_forward_context(
            None, self.config, num_tokens=own, num_tokens_across_dp=torch.tensor(batches)
        ):
            self.check(-(-own // self.sp_size), alone, has_shared_experts)
        return list(rows_seen)


@contextmanager
def joined(config, rank, port):
    torch.set_num_threads(1)
    parallel = config.parallel_config
    parallel.data_parallel_rank = parallel.data_parallel_index = rank
    parallel.data_parallel_master_ip, parallel._data_parallel_master_port_list = "127.0.0.1", [port]
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"tcp://127.0.0.1:{port}", rank, "gloo")
        ensure_model_parallel_initialized(1, 1)
        yield
