"""SGLang's two-batch-overlap dispatcher on ll_ep's kernels, in auto mode, with decode in a graph."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch

from .test_sglang import FLAG, RANKS, Layer, as_scheduler, model, new_dispatcher, set_prefill, start

__all__ = ["model"]

pytestmark = pytest.mark.gpu


def run_experts(received, weights):
    """On every row, since a graph cannot ask for the counts."""
    from sglang.srt.layers.moe.token_dispatcher import DeepEPLLCombineInput

    rows = received.hidden_states.float() * received.hidden_states_scale.repeat_interleave(128, dim=-1)
    return DeepEPLLCombineInput((rows @ weights).bfloat16(), received.topk_ids, received.topk_weights)


def tensors_of(half):
    return half.x, *half.routing, half.local_weights


def prefill(dispatcher, rank, seed):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    set_prefill(True)
    halves = [Layer(rank, 900 - 500 * rank, seed), Layer(rank, 300 * rank, seed + 1)]
    for index, half in enumerate(halves):
        routing = StandardTopKOutput(*(tensor.cuda() for tensor in half.routing))
        dispatcher.dispatch_a(hidden_states=half.x.cuda(), topk_output=routing, tbo_subbatch_index=index)
    for index, half in enumerate(halves):
        outputs = half.run_experts(dispatcher.dispatch_b(tbo_subbatch_index=index))
        dispatcher.combine_a(combine_input=outputs, tbo_subbatch_index=index)
    for index, half in enumerate(halves):
        half.check(dispatcher.combine_b(tbo_subbatch_index=index).cpu())
        assert half.format == "DEEPEP_NORMAL"
    set_prefill(False)


def replay_overlapped_steps(patch, rank):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    patch.undo()
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dispatcher = new_dispatcher()
    # SGLang quantises for normal mode with a kernel package of its own.
    dispatcher.set_quant_config({"normal_dispatcher_output_dtype": "bf16"})

    def draw(seed):
        return [Layer(rank, 4 + rank, seed), Layer(rank, 6 - 3 * rank, seed + 1)]

    static = [[tensor.cuda() for tensor in tensors_of(half)] for half in draw(0)]

    def step():
        for index, (x, *routing, _) in enumerate(static):
            dispatcher.dispatch_a(
                hidden_states=x, topk_output=StandardTopKOutput(*routing), tbo_subbatch_index=index
            )
        for index, (*_, weights) in enumerate(static):
            outputs = run_experts(dispatcher.dispatch_b(tbo_subbatch_index=index), weights)
            dispatcher.combine_a(combine_input=outputs, tbo_subbatch_index=index)
        return [dispatcher.combine_b(tbo_subbatch_index=index) for index in range(len(static))]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = step()
    for seed in (2, 4, 6):
        prefill(dispatcher, rank, seed)
        halves = draw(seed)
        for tensors, half in zip(static, halves, strict=True):
            for tensor, new in zip(tensors, tensors_of(half), strict=True):
                tensor.copy_(new)
        graph.replay()
        for half, out in zip(halves, outs, strict=True):
            half.wire_type = torch.float8_e4m3fn
            half.check(out.cpu())


def run_rank(rank, command, folder):
    patch = pytest.MonkeyPatch()
    if find_spec("sgl_kernel") is None:
        # SGLang imports its compiled kernels if it sees a GPU. Its dispatcher uses none of them.
        patch.setattr(torch.cuda, "is_available", lambda: False)
    server_args = start(command)
    import sglang.srt.batch_overlap.two_batch_overlap  # noqa: F401

    as_scheduler(server_args, rank, folder, partial(replay_overlapped_steps, patch))


def test_two_batch_overlap_with_decode_in_a_graph(model, tmp_path):
    options = f"--device cuda --tp-size {RANKS} {FLAG} --attn-dp-size {RANKS} --enable-two-batch-overlap"
    torch.multiprocessing.spawn(run_rank, (["--model-path", str(model), *options.split()], tmp_path), RANKS)
