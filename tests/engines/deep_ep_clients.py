"""An MoE layer over two ranks, through the own classes of the DeepEP client that the argument names."""

import sys
import tempfile
from types import SimpleNamespace

import torch
import torch.distributed as dist

from ..harness.ranks import join_world

RANKS, EXPERTS, TOPK, HIDDEN, CAP = 2, 8, 3, 256, 64
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


class Layer:
    """Expert n multiplies a token by n + 1."""

    def __init__(self, rank):
        torch.manual_seed(rank)
        self.first = rank * EXPERTS // RANKS
        self.x = torch.randn(37 - 30 * rank, HIDDEN).bfloat16().to(DEVICE)
        self.weights, self.ids = (each.to(DEVICE) for each in torch.rand(len(self.x), EXPERTS).topk(TOPK))

    def run_experts(self, rows, ids, weights):
        """`ids` are global."""
        is_ours = (ids >= self.first) & (ids < self.first + EXPERTS // RANKS)
        return (rows * (weights * (ids + 1)).where(is_ours, 0).sum(1, keepdim=True)).bfloat16()

    def made_global(self, ids):
        return ids.where(ids < 0, ids + self.first)

    def check(self, out):
        assert_close(out, self.x * (self.weights * (self.ids + 1)).sum(1, keepdim=True))


def assert_close(got, expected):
    assert ((got - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all()


def vllm():
    import deep_ep
    from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_v2
    from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

    def round_trip(mover, layer, are_local=False):
        sent = layer.x, layer.weights, layer.ids, EXPERTS, None, False, FUSED_MOE_UNQUANTIZED_CONFIG
        rows, _, _, ids, weights = mover.prepare_async(*sent)()
        y, out = layer.run_experts(rows, layer.made_global(ids) if are_local else ids, weights), layer.x * 0
        mover.finalize_async(out, y, weights, ids, False, TopKWeightAndReduceNoOP())()
        layer.check(out)

    def on_rank(layer):
        group, place = dist.group.WORLD, (RANKS, RANKS, layer.first)
        round_trip(deepep_ht.DeepEPHTPrepareAndFinalize(deep_ep.Buffer(group, 1 << 26), *place), layer)
        # With no forward context, vLLM takes the cap from each rank's own tokens.
        sizes = SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor([CAP]))
        deepep_v2.is_forward_context_available = lambda: True
        deepep_v2.get_forward_context = lambda: SimpleNamespace(dp_metadata=sizes)
        buffer = deep_ep.ElasticBuffer(
            group, num_max_tokens_per_rank=CAP, hidden=HIDDEN, allow_multiple_reduction=False
        )
        for options in ({}, {"do_expand": True, "expert_alignment": 8}):
            mover = deepep_v2.DeepEPV2PrepareAndFinalize(buffer, *place, EXPERTS, TOPK, **options)
            mover.defer_globalize = DEVICE == "cpu"  # Its kernel for that needs a GPU.
            round_trip(mover, layer, mover.defer_globalize and not options)

    return on_rank


def sglang():
    from sglang.srt.layers.dp_attention import set_is_extend_in_batch
    from sglang.srt.layers.moe.token_dispatcher import deepep_v2

    def on_rank(layer):
        deepep_v2._get_allow_hybrid_mode = lambda: True  # These two read a running server's arguments.
        deepep_v2._DeepEPv2Impl._masked_token_capacity = lambda *_: RANKS * CAP
        sizes = TOPK, EXPERTS, EXPERTS // RANKS, HIDDEN
        for is_prefill, is_expanded in ((False, True), (True, True), (True, False)):
            set_is_extend_in_batch(is_prefill)
            dispatcher = deepep_v2.DeepEPv2Dispatcher(dist.group.WORLD, *sizes, torch.bfloat16, False)
            dispatcher._impl._prefill_expand_enabled = is_expanded
            got = dispatcher.dispatch(
                layer.x, SimpleNamespace(topk_weights=layer.weights, topk_ids=layer.ids)
            )
            ids, weights = got.topk_ids, got.topk_weights
            if is_expanded:
                ends = -(-got.psum_num_recv_tokens_per_expert // got.expert_alignment) * got.expert_alignment
                rows = torch.arange(len(weights), device=DEVICE)
                ids, weights = torch.searchsorted(ends, rows, right=True)[:, None], weights[:, None]
            y = layer.run_experts(got.hidden_states, layer.made_global(ids), weights)
            layer.check(dispatcher.combine(deepep_v2.DeepEPv2CombineInput(y, got.topk_weights)))

    return on_rank


def megatron():
    from megatron.core.transformer.moe import fused_a2a

    def first_generation(layer, x, weights):
        group = dist.group.WORLD
        rows, ids, weights, _, handle = fused_a2a.fused_dispatch(x, layer.ids, weights, EXPERTS, group, True)
        y = layer.run_experts(rows, layer.made_global(ids), weights)
        return fused_a2a.fused_combine(y, group, handle, True)[0]

    def second_generation(layer, x, weights):
        buffer = fused_a2a.ElasticBuffer(dist.group.WORLD, hidden=HIDDEN)
        rows, ids, weights, _, handle = fused_a2a.deepepv2_dispatch(
            buffer, x, layer.ids, weights, EXPERTS, CAP
        )
        return fused_a2a.deepepv2_combine(
            buffer, layer.run_experts(rows, layer.made_global(ids), weights), handle
        )[0]

    def on_rank(layer):
        # The releases that have the second need Python 3.12.
        for forward in (first_generation, second_generation)[: 1 + hasattr(fused_a2a, "deepepv2_dispatch")]:
            x, weights = layer.x.clone().requires_grad_(), layer.weights.clone().requires_grad_()
            layer.check(out := forward(layer, x, weights))
            out.backward(layer.x)
            layer.check(x.grad)
            assert_close(weights.grad, layer.x.float().square().sum(1, keepdim=True) * (layer.ids + 1))

    return on_rank


def run_rank(rank, client, folder):
    on_rank = CLIENTS[client]()
    join_world(rank, RANKS, folder)
    on_rank(Layer(rank))
    dist.barrier()


CLIENTS = {each.__name__: each for each in (vllm, sglang, megatron)}

if __name__ == "__main__":
    CLIENTS[sys.argv[1]]()  # Forked ranks then share its slow import.
    with tempfile.TemporaryDirectory() as folder:
        method = "fork" if DEVICE == "cpu" else "spawn"
        torch.multiprocessing.start_processes(run_rank, (sys.argv[1], folder), RANKS, start_method=method)
