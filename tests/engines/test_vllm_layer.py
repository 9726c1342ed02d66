"""An MoE layer through the vLLM plugin, over two ranks on the CPU."""

import json
import os
import re
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ll_ep import Buffer
from ll_ep.low_latency.pending import PendingCall
from ll_ep.tools.engine_size import PAGE_BYTES, engine_sizes
from ll_ep.tools.models import PRESETS

from ..harness.commands import free_port
from ..harness.metrics import samples_of
from .vllm_cpu import (
    CAP,
    EXPERTS,
    FLAG,
    HIDDEN,
    TOPK,
    BatchedExperts,
    Layer,
    TokenExperts,
    configure,
    joined,
    make_moe,
    rows_seen,
)

# isort: split
from fastapi import FastAPI
from fastapi.testclient import TestClient
from ll_ep_vllm import activations, layer, layouts, manager, metrics, prepare_finalize
from ll_ep_vllm.options import Options
from vllm.forward_context import DPMetadata, create_forward_context
from vllm.model_executor.layers.fused_moe import all2all_utils, config
from vllm.model_executor.layers.fused_moe.oracle import fp8
from vllm.v1.worker import ubatch_utils, ubatching

SMALL_CAP = ["--additional-config", json.dumps({"ep_decode_cap": CAP})]
BATCHED_ROWS = (EXPERTS // 2, 256)
EIGHT_RANKS = config.FusedMoEParallelConfig(1, 1, 8, 8, 0, 0, 0, 0, 1, True, "allgather_reducescatter", False)


def overlap(part, sizes):
    """Two micro-batches that hand over to each other, in vLLM's own contexts. The CPU has no streams."""
    slices = [
        ubatch_utils.UBatchSlice(None, tokens) for tokens in (slice(0, sizes[0]), slice(sizes[0], sum(sizes)))
    ]
    steps = [DPMetadata(torch.tensor([size, size])) for size in sizes]
    contexts = [create_forward_context(None, part.config, step, ubatch_slices=slices) for step in steps]
    ready, finished = threading.Barrier(3), []
    rows_seen.clear()

    def run(context, own):
        with context:
            for _ in range(2):
                part.check(own.num_tokens, first_token=own.token_slice.start)
        finished.append(own.num_tokens)

    with mock.patch.object(ubatching, "current_stream", lambda: None), mock.patch("torch.Event"):
        both = ubatching.make_ubatch_contexts(2, None, None, contexts, ready)
        threads = [
            threading.Thread(target=run, args=each, daemon=True) for each in zip(both, slices, strict=True)
        ]
        for thread in threads:
            thread.start()
        ready.wait()
        both[0].cpu_wait_event.set()
        for thread in threads:
            thread.join(60)
    assert finished == sizes
    return rows_seen[: len(rows_seen) // 2]


def hooks_in(step):
    with mock.patch.object(PendingCall, "__init__", autospec=True, side_effect=PendingCall.__init__) as made:
        step()
    return made.call_count


def calls_of(name):
    return mock.patch.object(Buffer, name, autospec=True, side_effect=getattr(Buffer, name))


class SleepPool(TorchDispatchMode):
    """Like the pool in which vLLM loads a model, it holds what the entering thread allocates."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.tensors.append(result)
        return result

    def wake_from_level_2(self, reloaded):
        """All but the model's own tensors come back with other bytes."""
        kept = {tensor.untyped_storage().data_ptr() for tensor in reloaded}
        for storage in (tensor.untyped_storage() for tensor in self.tensors):
            if storage.data_ptr() not in kept:
                storage.fill_(0x55)


def layer_after_sleep(config, rank, batched):
    with SleepPool() as pool:
        part = Layer(config, rank, batched)
    pool.wake_from_level_2(reloaded=(part.w1, part.w2, part.expert_map, part.adapters))
    return part


def run_lora_steps(config, rank, ours):
    from vllm.lora.layers.fused_moe import FusedMoEWithLoRA

    whole = Layer(config, rank, batched=False, has_lora=True)
    with mock.patch.object(ours, "support_fault_tolerance", True), mock.patch.object(ours, "_create"):
        in_chunks = Layer(config, rank, batched=False, has_lora=True)
    for part in (whole, in_chunks):
        for batches in ((CAP, 3), (2, 2 * CAP + 5)):
            assert len(part.step(batches)) == (3 if part is in_chunks and batches[1] > CAP else 1)
        overlap(part, [CAP, CAP + 1])
    moe = whole.kernel.fused_experts.moe_config
    base = SimpleNamespace(expert_placement_strategy="linear")
    FusedMoEWithLoRA._ep_check(SimpleNamespace(use_ep=True, moe_config=moe, base_layer=base))
    assert moe.moe_parallel_config.all2all_backend == "deepep_low_latency"


def run_steps(rank, model, port):
    config = configure(model, *FLAG, *SMALL_CAP)
    with joined(config, rank, port):
        tokens, in_chunks = (layer_after_sleep(config, rank, batched) for batched in (False, True))
        with mock.patch.dict(layouts.UNBATCHED, {BatchedExperts: TokenExperts}):
            both = Layer(config, rank, batched=True)
        # Up to the cap, every rank counts as the fullest. Beyond it the experts get no spare row.
        for batches, rows in {(CAP, 3): 2 * CAP, (1, 5): 10, (1, CAP + 1): CAP + 2, (100, 7): 107}.items():
            chunks = -(-max(batches) // CAP)
            assert tokens.step(batches) == [(rows,)]
            assert in_chunks.step(batches) == [BATCHED_ROWS] * chunks
            assert both.step(batches) == [BATCHED_ROWS if chunks == 1 else (rows,)]

        sequence_parallel = Layer(config, rank, batched=False, sp_size=8)
        assert sequence_parallel.step((64, 9)) == [(2 * 8,)]
        assert sequence_parallel.step((8 * CAP + 1, 9)) == [(CAP + 1 + 2,)]

        # The micro-batches lie on either side of the cap.
        assert overlap(both, [CAP, CAP + 1]) == [BATCHED_ROWS, (2 * CAP + 2,)]
        assert overlap(in_chunks, [CAP, CAP + 1]) == [BATCHED_ROWS] * 4

        for part in (tokens, in_chunks):
            assert hooks_in(lambda part=part: part.step((3, 5), has_shared_experts=False)) == 0
            assert hooks_in(lambda part=part: part.step((3, 5))) == 1
            assert hooks_in(lambda part=part: overlap(part, [3, 3])) == 2 * 2 * 2

        with calls_of("dispatch_tokens") as calls:
            overlap(tokens, [3, 3])
        assert [call.kwargs["slot"] for call in calls.call_args_list] == [0, 1, 0, 1]
        # The fullest rank's tokens decide for both.
        with mock.patch.object(Buffer, "should_dispatch_weights", lambda _, most, *shape: most > 4):
            for batches, is_weighted in {(3, 4): False, (1, 5): True}.items():
                with calls_of("low_latency_dispatch") as calls:
                    in_chunks.step(batches)
                assert (calls.call_args.kwargs["topk_weights"] is not None) == is_weighted

        ours = all2all_utils.get_ep_all2all_manager()
        assert len(ours._open) == 2  # All layers share them.
        run_lora_steps(config, rank, ours)
        ours.destroy()
        assert not ours._open


def test_every_size_of_step_gives_the_right_rows_also_after_sleep(model):
    torch.multiprocessing.spawn(run_steps, (model, free_port()), 2)


def send_to_the_last_expert(rank, model, port):
    config = configure(model, *FLAG, *SMALL_CAP)
    with joined(config, rank, port):
        part = layer_after_sleep(config, rank, batched=False)
        for tokens in (3, 100):
            ids = torch.tensor([EXPERTS - 1, *[-1] * (TOPK - 1)]).repeat(tokens, 1)
            time.sleep(0.5 * rank)
            part.apply(torch.ones(tokens, HIDDEN).bfloat16(), torch.ones(tokens, TOPK), ids)
        all2all_utils.get_ep_all2all_manager().destroy()


def test_the_workers_metrics_are_on_vllms_own_page_and_outlive_sleep(model):
    from vllm.entrypoints.serve.instrumentator.metrics import attach_router

    configure(model, *FLAG)
    for file in Path(os.environ[metrics.FOLDER]).iterdir():  # Other tests' ranks wrote them.
        file.unlink()
    attach_router(app := FastAPI())
    torch.multiprocessing.spawn(send_to_the_last_expert, (model, free_port()), 2)
    value = samples_of(TestClient(app).get("/metrics").text)
    for buffer, tokens in {"decode": 3, "prefill": 100}.items():
        assert value("expert_tokens_total", buffer=buffer, rank=1, layer=0, expert=EXPERTS - 1) == 2 * tokens
        assert value("peer_wait_seconds_total", buffer=buffer, rank=0, phase="dispatch", peer=1) > 0
        assert value("peer_masked", buffer=buffer, rank=0, peer=1) == 0


def buffers_asked_for(step, hosts=("a",) * 8):
    """The arguments of each buffer that DeepSeek-V3's layer creates on 8 ranks."""
    moe = make_moe(EIGHT_RANKS, hidden_dim=7168, num_experts=256, experts_per_token=8, max_num_tokens=step)
    ours = manager.LlEpAll2AllManager.__new__(manager.LlEpAll2AllManager)
    vars(ours).update(world_size=8, cpu_group=None, support_fault_tolerance=False, _timeout_s=9)
    vars(ours).update(_buffers=[], _normal_buffers=[], _open=[], _metrics=None)
    with (
        mock.patch.object(
            Buffer, "__init__", lambda _, *sizes, **options: asked.append((sizes[1:], options))
        ),
        mock.patch.multiple(Buffer, backend="cuda", nbytes=0, group_size=8, create=True),
        mock.patch(
            "torch.distributed.all_gather_object", lambda out, *_: out.__setitem__(slice(None), hosts)
        ),
    ):
        asked, plain = [], config.FUSED_MOE_UNQUANTIZED_CONFIG
        mover = prepare_finalize.make_prepare_finalize(
            lambda moe, quant_config, all2all_manager: None, moe, plain, ours
        )
        layer.Layer(mover, TokenExperts(moe, plain))
    return asked


def test_buffer_memory_follows_the_decode_cap_and_not_the_step():
    sizes = [sizes for sizes, _ in buffers_asked_for(8192)]
    assert sizes == [sizes for sizes, _ in buffers_asked_for(131072)]
    assert [[size >> 20 for size in each] for each in sizes] == [[0, 114], [75, 0]]
    assert len(buffers_asked_for(256)) == 1
    plan = engine_sizes("vllm", PRESETS["deepseek-v3"], 256, 8, 8, shrink=False)
    assert 0 <= plan["decode"] - sizes[0][1] - (10 << 20) < PAGE_BYTES  # With the cells for small calls.
    assert 0 <= plan["prefill"] - sizes[1][0] < PAGE_BYTES


def test_normal_mode_has_room_for_every_node():
    hint = Buffer.get_dispatch_config(8).get_rdma_buffer_size_hint
    for hosts, node in {"aaaabbbb": 4, "aabbccdd": 2, "aabbaabb": 2, "aaabbbbb": 1}.items():
        (_, remote), _ = buffers_asked_for(8192, hosts)[1]
        assert remote == hint(2 * 7168, 8, ranks_per_node=node)


@pytest.mark.parametrize(("value", "is_used"), [(None, True), ("1", True), ("0", False)])
def test_a_rack_s_fabric_is_used_unless_vllms_variable_forbids_it(value, is_used):
    with mock.patch.dict(os.environ, {manager.USE_FABRIC: value} if value else {}):
        assert [options["allow_mnnvl"] for _, options in buffers_asked_for(8192)] == [is_used] * 2


@pytest.mark.parametrize(
    ("changes", "layout", "capability", "reason"),
    [
        ({}, "auto", 90, "measured fastest"),
        ({"moe_backend": "deep_gemm"}, "auto", 90, "measured fastest"),
        ({}, "token", 90, "ep_layout asks"),
        ({}, "auto", 100, "not been measured on this GPU"),
        ({"moe_backend": "triton"}, "auto", 90, "--moe-backend triton"),
        ({"in_dtype": torch.float16}, "auto", 90, "needs BF16"),
        ({"hidden_dim": 2880}, "auto", 90, "whole blocks"),
        ({"swiglu_limit": 7.0}, "auto", 90, "plain SiLU"),
        ({"activation": config.MoEActivation.GELU}, "auto", 90, "does not support .*GELU"),
    ],
)
def test_block_fp8_takes_the_masked_gemm_where_it_was_measured_and_can_run(
    changes, layout, capability, reason
):
    moe = make_moe(EIGHT_RANKS, **{"hidden_dim": 7168, "intermediate_size": 2048, **changes})
    scales = torch.ones(1)
    block_fp8 = config.fp8_w8a8_moe_quant_config(scales, scales, block_shape=[128, 128])
    with (
        mock.patch.object(Options, "current", lambda: Options(layout)),
        mock.patch.object(
            layouts.current_platform, "is_device_capability", lambda asked: asked == capability
        ),
        mock.patch.object(layouts.BatchedDeepGemmExperts, "_supports_current_device", lambda: True),
    ):
        kernels = layouts.choose_kernels(layouts.TritonExperts(moe, block_fp8))
        unquantised = layouts.choose_kernels(layouts.TritonExperts(moe, config.FUSED_MOE_UNQUANTIZED_CONFIG))
        vllms_order = [
            fp8.Fp8MoeBackend.FLASHINFER_CUTLASS,
            fp8.Fp8MoeBackend.DEEPGEMM,
            fp8.Fp8MoeBackend.TRITON,
        ]
        first = layouts.order_fp8_kernels(lambda *_: vllms_order, moe, *layouts.BLOCK_FP8_KEYS)[0]
    assert re.search(reason, kernels.reason)
    assert unquantised[:2] == (layouts.TritonExperts,) * 2
    if reason == "measured fastest":
        assert (*kernels[:2], first.name) == (
            layouts.BatchedDeepGemmExperts,
            layouts.TritonOrDeepGemmExperts,
            "TRITON",
        )
    else:
        assert (*kernels[:2], first.name) == (
            layouts.TritonExperts,
            layouts.TritonExperts,
            "FLASHINFER_CUTLASS",
        )


@pytest.mark.parametrize(
    ("scheme", "travels_as"),
    [
        ({"quant_dtype": torch.float8_e4m3fn, "block_shape": [128, 128]}, torch.float8_e4m3fn),
        ({"quant_dtype": torch.int8, "per_act_token_quant": True}, torch.int8),
        ({"quant_dtype": torch.float8_e4m3fn}, torch.bfloat16),
        ({"quant_dtype": torch.float8_e4m3fn, "a1_scale": torch.tensor(0.5)}, torch.bfloat16),
        ({"quant_dtype": "mxfp8", "block_shape": [1, 32]}, torch.bfloat16),
    ],
)
def test_rows_are_quantised_once_and_spare_rows_set_no_scale(scheme, travels_as):
    def quantise(x, given, dtype, per_token, block, **_):
        """vLLM's own need a GPU."""
        assert len(x) and x.dtype == torch.bfloat16
        scales = x.float().abs().amax(1, keepdim=True) / 127
        scales = scales if per_token or block else scales.max() if given is None else given
        return (x / scales).round().to(torch.float8_e4m3fn if dtype == "mxfp8" else dtype), scales

    rows = activations.Activations(config.FusedMoEQuantConfig.make(**scheme), experts_quantise=False)
    x, ids = torch.randn(4, 256).bfloat16(), torch.tensor([[0, -1], [1, 0], [-1, 1], [-1, -1]])
    x[3] = torch.nan
    with mock.patch.object(activations, "moe_kernel_quantize_input", quantise):
        sent = rows.to_send(x)
        values, scales = rows.for_experts(sent, ids, -1)
        assert len(activations.values_and_scales(rows.to_send(x[:0]))[0]) == 0
    assert activations.values_and_scales(sent)[0].dtype == travels_as
    assert values.itemsize == 1
    torch.testing.assert_close((values.float() * scales)[:3], x[:3].float(), atol=0.3, rtol=0.07)
