"""The plugin in the real SGLang. Selecting it changes a process for good, so no body runs in pytest's own."""

import inspect
import logging
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ..harness.metrics import samples_of
from ..harness.ranks import join_world
from .models import MODELS

if find_spec("sglang") is None:  # Importing it here would change the process for the other tests.
    pytest.skip("needs SGLang: run .ci/engines", allow_module_level=True)

FLAG = "--ep-backend ll_ep"
LOW_LATENCY = "--deepep-mode low_latency"
EIGHT_SMS = '{"normal_dispatch":{"num_sms":8},"normal_combine":{"num_sms":8}}'
CAP = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
DEEPEP = "sglang.srt.layers.moe.token_dispatcher.deepep"
SENDS = ("send_kv", "_send_kv", "send_kv_chunk", "_send_kv_chunk")
RANKS, EXPERTS, TOPK, HIDDEN = 2, 8, 2, 256


def import_engine():
    os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    import_module("sglang.srt.managers.scheduler")


def in_child(method, body, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as child:
        return child.submit(body, *arguments).result()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from transformers import Qwen3MoeConfig

    folder = tmp_path_factory.mktemp("model")
    config = Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"], num_hidden_layers=2, dtype="bfloat16")
    config.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def launch(model):
    """Runs `body(command line, ...)` in a fresh fork of a process that has done SGLang's slow import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), import_engine) as template:

        def run(body, options, *arguments):
            command = f"--model-path {model} --device cuda --tp-size {RANKS} {options}"
            return template.submit(in_child, "fork", body, command.split(), *arguments).result()

        yield run


def start(command):
    """What `sglang serve` does before it starts its schedulers."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    server_args = prepare_server_args(command)
    server_args.resolve_once()
    server_args.check_server_args()
    return server_args


def resolve(command, environment=()):
    os.environ.update(environment)
    return start(command).resolved_dict()


def outcome(command, environment=()):
    """The resolved options, the plugin's warnings, and its cap unless it is idle."""
    with (
        mock.patch.object(logging.getLogger("ll_ep"), "warning") as warn,
        mock.patch("sglang.srt.arg_groups.mega_moe_hook.check_mega_moe_compat"),  # It asks for a GPU.
    ):
        resolved = resolve(command, environment)
    cap = os.environ.get("LL_EP_SGLANG_CAP")
    return resolved, [call.args[0] % call.args[1:] for call in warn.mock_calls], cap and int(cap)


def save_model(folder, name, quantisation=None):
    import transformers

    family, architecture, fields = MODELS[name]
    quantised = {"quantization_config": quantisation} if quantisation else {}
    transformers.AutoConfig.for_model(
        family, architectures=[architecture], dtype="bfloat16", **fields, **quantised
    ).save_pretrained(folder)
    return f"--model-path {folder} --random-seed 1"


@pytest.mark.parametrize(
    ("options", "environment", "chunk", "requests"),
    [
        (FLAG, {}, 256, 128),
        ("", {"LL_EP_SGLANG": "1"}, 256, 128),
        (FLAG, {CAP: "512"}, 1024, 512),
        (f"{FLAG} --attn-dp-size 2 --enable-two-batch-overlap", {}, 128, 256),
        (f"--moe-a2a-backend deepep {FLAG} --chunked-prefill-size 64 --max-running-requests 9", {}, 64, 9),
    ],
)
def test_in_low_latency_mode_every_batch_fits_the_cap(launch, options, environment, chunk, requests):
    resolved = launch(resolve, f"{options} {LOW_LATENCY}", environment)
    assert (resolved["moe_a2a_backend"], resolved["deepep_mode"]) == ("deepep", "low_latency")
    assert resolved["ep_size"] == RANKS
    assert (resolved["chunked_prefill_size"], resolved["max_running_requests"]) == (chunk, requests)
    assert resolved["cuda_graph_config"]["decode"]["backend"] == "full"


@pytest.mark.parametrize(
    ("options", "mode", "requests"), [("", "auto", 128), ("--deepep-mode normal", "normal", None)]
)
def test_with_normal_mode_prefill_is_as_large_as_with_deepep(launch, options, mode, requests):
    resolved = launch(resolve, f"{FLAG} {options}")
    assert (resolved["moe_a2a_backend"], resolved["deepep_mode"]) == ("deepep", mode)
    assert resolved["max_running_requests"] == requests
    plain = launch(resolve, f"--moe-a2a-backend deepep {options}")
    assert resolved["chunked_prefill_size"] == plain["chunked_prefill_size"] > 256


def test_prefill_graphs_that_hold_low_latency_calls_fit_the_cap(launch):
    options = f"{FLAG} --cuda-graph-backend-prefill breakable"
    graphs = launch(resolve, f"{options} {LOW_LATENCY}")["cuda_graph_config"]["prefill"]
    assert graphs["backend"] == "breakable"
    assert max(graphs["bs"]) == graphs["max_bs"] == 256
    assert max(launch(resolve, options)["cuda_graph_config"]["prefill"]["bs"]) > 256


@pytest.mark.parametrize(
    ("options", "cap"),
    [
        ("--max-running-requests 256", 128),
        ("--max-running-requests 257", 256),
        ("--max-running-requests 4096 --attn-dp-size 2", 2048),
        (f"{LOW_LATENCY} --chunked-prefill-size 600", 384),
        (f"{LOW_LATENCY} --chunked-prefill-size 512 --attn-dp-size 2", 256),
        ("--speculative-algorithm NGRAM --speculative-num-draft-tokens 8 --max-running-requests 64", 256),
    ],
)
def test_the_cap_follows_the_server_s_limits(launch, options, cap):
    assert launch(outcome, f"{FLAG} {options}")[1:] == ([], cap)


@pytest.mark.parametrize(
    ("options", "environment", "message"),
    [
        (f"{LOW_LATENCY} --chunked-prefill-size -1", {}, "not chunked"),
        ("--max-running-requests 200000", {}, "as 65536 fit"),
        ("", {CAP: "2048"}, "from 1 to 1024"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(launch, options, environment, message):
    with pytest.raises(ValueError, match=f"--ep-backend ll_ep cannot serve .*{message}"):
        launch(resolve, f"{FLAG} {options}", environment)


RECIPE = "--tp-size 8 --attn-dp-size 8 --moe-a2a-backend"


@pytest.mark.parametrize(
    ("name", "quantisation", "options", "runner", "warning"),
    [
        ("DeepSeek-V3", BLOCK_FP8, f"{RECIPE} deepep", "auto", None),
        ("DeepSeek-V3", BLOCK_FP8, f"{RECIPE} deepep --enable-two-batch-overlap --enable-eplb", "auto", None),
        ("DeepSeek-V3", BLOCK_FP8, "--tp-size 8 --ep-size 8", "auto", None),
        ("DeepSeek-V3", None, "--tp-size 8 --ep-size 8", "deep_gemm", None),
        ("DeepSeek-V3", BLOCK_FP8, f"{RECIPE} deepep_v2", "auto", "--moe-a2a-backend deepep_v2"),
        ("DeepSeek-V3", BLOCK_FP8, f"{RECIPE} megamoe", "auto", "This may be slower"),
        ("Qwen3", BLOCK_FP8, f"{RECIPE} deepep --max-running-requests 2048", "auto", None),
    ],
)
def test_published_commands_take_ll_ep(launch, tmp_path, name, quantisation, options, runner, warning):
    resolved, warnings, cap = launch(outcome, f"{save_model(tmp_path, name, quantisation)} {options} {FLAG}")
    assert (resolved["moe_a2a_backend"], resolved["moe_runner_backend"]) == ("deepep", runner)
    assert cap == (256 if "2048" in options else 128)
    assert [each.endswith(warning) for each in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("name", "options", "remedy"),
    [
        ("Qwen3", "--ep-size 2 --dtype float16", "pass --dtype bfloat16"),
        ("gpt-oss", "--tp-size 4 --ep-size 4", "add --moe-a2a-backend deepep"),
        ("Mixtral", "--ep-size 2", "add --moe-a2a-backend deepep"),
        ("Qwen3", "--tp-size 1", "pass --tp-size 2 or more"),
        ("Qwen3", "--moe-runner-backend triton", "pass --moe-runner-backend deep_gemm"),
        ("Qwen3", "--quantization w8a8_int8", "pass --moe-runner-backend humming"),
        ("Qwen3", "--ep-num-redundant-experts 1", "pass --ep-num-redundant-experts 2"),
        ("Qwen3", "--use-ray", "leave out --use-ray"),
    ],
)
def test_where_sglang_has_no_deepep_path_the_command_stays_as_it_is(launch, tmp_path, name, options, remedy):
    command = f"{save_model(tmp_path, name)} {options}"
    resolved, (warning,), cap = launch(outcome, f"{command} {FLAG}")
    assert (resolved, cap) == (launch(resolve, command), None)
    assert warning.startswith("ll_ep is idle") and warning.endswith(remedy)


def resolve_unselected(command, environment):
    deepep = import_module(DEEPEP)
    before = dict(vars(deepep)), dict(vars(deepep.DeepEPBuffer))
    for name in [name for name in sys.modules if name.partition(".")[0] == "ll_ep"]:
        del sys.modules[name]  # The test helpers imported it.
    resolved = resolve(command, environment)
    assert (dict(vars(deepep)), dict(vars(deepep.DeepEPBuffer))) == before
    assert "LL_EP_SGLANG" not in os.environ
    return resolved, sorted(name for name in sys.modules if name.startswith("ll_ep"))


def test_unselected_it_changes_nothing(launch):
    with_plugin, imported = launch(resolve_unselected, "--random-seed 1", {})
    without_plugin, not_imported = launch(resolve_unselected, "--random-seed 1", {"SGLANG_PLUGINS": "other"})
    assert with_plugin == without_plugin
    assert (imported, not_imported) == (["ll_ep_sglang", "ll_ep_sglang.patches"], [])


def resolve_without_a_seam(command, environment):
    del import_module(DEEPEP).DeepEPBuffer.get_deepep_buffer
    return resolve(command, environment)


def test_without_a_seam_only_the_selection_fails(launch):
    for options, environment in [(FLAG, {}), ("", {"LL_EP_SGLANG": "1"})]:
        with pytest.raises(SystemExit, match=r"supports SGLang .*1\.0\.1.*get_deepep_buffer"):
            launch(resolve_without_a_seam, options, environment)
    assert launch(resolve_without_a_seam, "", {})["moe_a2a_backend"] == "none"


def on_schedulers(command, body, folder, method):
    server_args = start(command)
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context(method)) as ranks:
        runs = [ranks.submit(as_scheduler, server_args, rank, folder, body) for rank in range(RANKS)]
        return [run.result() for run in runs]


def as_scheduler(server_args, rank, folder, body):
    """The start of SGLang's `run_scheduler_process`, with a gloo group in place of its GPU's."""
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, publish

    load_plugins()
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=rank))
    initialize_moe_config()
    join_world(rank, RANKS, folder)
    try:
        return body(rank)
    finally:
        dist.barrier()


def new_dispatcher(dtype=torch.bfloat16, topk=TOPK):
    """With the arguments of SGLang's `create_moe_dispatcher`."""
    from sglang.srt.batch_overlap.two_batch_overlap import MaybeTboDeepEPDispatcher
    from sglang.srt.layers.moe.utils import get_deepep_mode

    return MaybeTboDeepEPDispatcher(
        group=dist.group.WORLD,
        router_topk=topk,
        permute_fusion=True,
        num_experts=EXPERTS,
        num_local_experts=EXPERTS // RANKS,
        hidden_size=HIDDEN,
        params_dtype=dtype,
        deepep_mode=get_deepep_mode(),
        async_finish=True,
        return_recv_hook=True,
    )


def create_buffers(dispatcher):
    """As SGLang's first dispatch does, or from 1.0 on its `prebuild`."""
    from ll_ep_sglang.buffer import buffers

    dispatcher._inners[0]._low_latency_dispatcher._get_buffer()
    return buffers


class Layer:
    """A batch of one rank, and linear experts that are the same on all."""

    def __init__(self, rank, tokens, seed=0):
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        torch.manual_seed(seed)
        self.weights = torch.randn(EXPERTS, HIDDEN, HIDDEN) / HIDDEN**0.5
        self.local_weights = self.weights.chunk(RANKS)[rank]
        torch.manual_seed(seed * RANKS + rank + 1000)
        self.x = torch.randn(tokens, HIDDEN).bfloat16()
        logits = torch.randn(tokens, EXPERTS)
        gates, ids = logits.softmax(-1).topk(TOPK)
        self.routing = StandardTopKOutput(gates, ids.int(), logits)
        self.inputs = {"hidden_states": self.x, "topk_output": self.routing}

    def run_experts(self, received):
        from sglang.srt.layers.moe.token_dispatcher import DeepEPLLCombineInput, DeepEPNormalCombineInput

        self.wire_type, rows = received.hidden_states.dtype, received.hidden_states.float()
        self.format = received.format.name
        if self.format == "DEEPEP_NORMAL":
            ids, gates = received.topk_ids, received.topk_weights
            each = torch.einsum("th,ehd->ted", rows, self.local_weights.to(rows.device))
            each = each.gather(1, ids.clamp(min=0)[..., None].expand(-1, -1, HIDDEN))
            return DeepEPNormalCombineInput((each * gates[..., None]).sum(1).bfloat16(), ids, gates)
        if received.hidden_states_scale is not None:
            rows = rows * received.hidden_states_scale.repeat_interleave(128, dim=-1)
        y = torch.full_like(rows, torch.nan, dtype=torch.bfloat16)
        for expert, count in enumerate(received.masked_m.tolist()):
            y[expert, :count] = rows[expert, :count] @ self.local_weights[expert]
        return DeepEPLLCombineInput(y, received.topk_ids, received.topk_weights)

    def check(self, out, tolerance=None):
        each = torch.einsum("th,tkhd->tkd", self.x.float(), self.weights[self.routing.topk_ids])
        expected = (each * self.routing.topk_weights[..., None]).sum(1)
        tolerance = tolerance or (0.02 if self.wire_type == torch.bfloat16 else 0.15)
        torch.testing.assert_close(out.float(), expected, atol=tolerance, rtol=0)


def round_trips(rank):
    dispatcher = new_dispatcher()
    for seed, tokens in enumerate([(5, 3), (0, 7), (1100, 1)]):
        layer = Layer(rank, tokens[rank], seed)
        layer.check(dispatcher.combine(combine_input=layer.run_experts(dispatcher.dispatch(**layer.inputs))))
    return layer.wire_type, import_module(DEEPEP).DeepEPBuffer._state().buffer.backend


def test_spawned_schedulers_round_trip_a_layer(launch, tmp_path):
    results = launch(on_schedulers, f"{FLAG} --max-running-requests 2200", round_trips, tmp_path, "spawn")
    assert results == [(torch.float8_e4m3fn, "torch")] * RANKS


def overlapped_round_trips(rank):
    """The stages in the order of SGLang's overlap: one half computes while the other travels."""
    dispatcher = new_dispatcher()
    for seed in (0, 2):
        halves = [Layer(rank, 4 + rank, seed), Layer(rank, 6 * rank, seed + 1)]
        for index, half in enumerate(halves):
            dispatcher.dispatch_a(**half.inputs, tbo_subbatch_index=index)
        for index, half in enumerate(halves):
            outputs = half.run_experts(dispatcher.dispatch_b(tbo_subbatch_index=index))
            dispatcher.combine_a(combine_input=outputs, tbo_subbatch_index=index)
        for index, half in enumerate(halves):
            half.check(dispatcher.combine_b(tbo_subbatch_index=index))
    return half.wire_type


@pytest.mark.parametrize(("name", "wire_type"), [("bf16", torch.bfloat16), ("fp8", torch.float8_e4m3fn)])
def test_two_batch_overlap_round_trips_a_layer(launch, tmp_path, name, wire_type):
    options = f"{FLAG} --attn-dp-size 2 --enable-two-batch-overlap --deepep-dispatcher-output-dtype {name}"
    assert launch(on_schedulers, options, overlapped_round_trips, tmp_path, "fork") == [wire_type] * RANKS


def round_trip_beside_padding(rank):
    dispatcher, layer = new_dispatcher(), Layer(rank, 3)
    routing = Layer(rank, 0).routing if rank else layer.routing
    received = dispatcher.dispatch(hidden_states=layer.x, topk_output=routing)
    out = dispatcher.combine(combine_input=layer.run_experts(received))
    torch.testing.assert_close(out, torch.zeros_like(layer.x)) if rank else layer.check(out)


def test_an_idle_ranks_padding_needs_no_routing(launch, tmp_path):
    launch(on_schedulers, FLAG, round_trip_beside_padding, tmp_path, "fork")


def options_of_each_call(rank):
    from ll_ep import Buffer

    def spy(name):
        return mock.patch.object(Buffer, name, autospec=True, side_effect=getattr(Buffer, name))

    dispatcher, layer = new_dispatcher(), Layer(rank, 5)
    with spy("low_latency_dispatch") as dispatches, spy("low_latency_combine") as combines:
        for pays in (False, True):
            with mock.patch.object(Buffer, "should_dispatch_weights", return_value=pays):
                outputs = layer.run_experts(dispatcher.dispatch(**layer.inputs))
            layer.check(dispatcher.combine(combine_input=outputs))
            dispatcher.register_deepep_dispatch_hook(lambda _: None)  # As for shared experts.
        dispatcher.dispatch_a(**layer.inputs)
        dispatcher.combine_a(combine_input=layer.run_experts(dispatcher.dispatch_b()))
        layer.check(dispatcher.combine_b())
    return (
        [(call.kwargs["return_recv_hook"], "topk_weights" in call.kwargs) for call in dispatches.mock_calls],
        [call.kwargs["return_recv_hook"] for call in combines.mock_calls],
    )


def test_a_call_has_a_hook_only_with_work_to_put_before_it(launch, tmp_path):
    expected = [(False, False), (True, True), (True, False)], [False, False, True]
    assert launch(on_schedulers, FLAG, options_of_each_call, tmp_path, "fork") == [expected] * RANKS


def set_prefill(is_prefill):
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.dp_attention import set_is_extend_in_batch

    # SGLang's normal-mode combine refuses to run without DeepGEMM, of which it uses nothing.
    deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM = is_prefill
    set_is_extend_in_batch(is_prefill)


def prefill_and_decode(rank):
    from sglang.srt.layers.moe.utils import get_deepep_mode

    dispatcher, formats = new_dispatcher(), []
    for seed, (is_prefill, tokens) in enumerate([(True, (700, 0)), (False, (5, 3))] * 2):
        set_prefill(is_prefill or get_deepep_mode().is_normal())
        layer = Layer(rank, tokens[rank], seed)
        layer.check(dispatcher.combine(combine_input=layer.run_experts(dispatcher.dispatch(**layer.inputs))))
        formats.append(layer.format)
    return formats


@pytest.mark.parametrize(
    ("options", "decode"),
    [
        ("", "DEEPEP_LL"),
        (f"--deepep-mode normal --deepep-config {EIGHT_SMS}", "DEEPEP_NORMAL"),
    ],
)
def test_prefill_takes_normal_mode(launch, tmp_path, options, decode):
    options = f"{FLAG} --deepep-dispatcher-output-dtype bf16 {options}"
    formats = launch(on_schedulers, options, prefill_and_decode, tmp_path, "fork")
    assert formats == [["DEEPEP_NORMAL", decode] * 2] * RANKS


def from_nvfp4(packed, tiled_scales):
    """`packed` is [experts, rows, hidden / 2]."""
    from ..low_latency.test_quantised_dispatch import E2M1

    codes = torch.stack([packed % 16, packed // 16], -1).flatten(2).long()
    scales = tiled_scales.float().permute(5, 2, 1, 0, 4, 3).flatten(4).flatten(1, 3)
    return E2M1[codes % 8].float() * (1 - codes // 8 * 2) * scales.repeat_interleave(16, -1)


def nvfp4_round_trip(rank):
    global_scale, dispatcher, layer = torch.tensor(300.0), new_dispatcher(), Layer(rank, 9 + rank)
    dispatcher.set_quant_config({"input_global_scale": global_scale})
    received = dispatcher.dispatch(**layer.inputs)
    rows = from_nvfp4(received.hidden_states.permute(2, 0, 1), received.hidden_states_scale) / global_scale
    outputs = layer.run_experts(received._replace(hidden_states=rows, hidden_states_scale=None))
    layer.check(dispatcher.combine(combine_input=outputs), tolerance=0.3)
    return received.hidden_states.dtype


def test_nvfp4_round_trips_a_layer(launch, tmp_path):
    assert launch(on_schedulers, FLAG, nvfp4_round_trip, tmp_path, "fork") == [torch.uint8] * RANKS


def quantise_per_token(rows):
    """In place of FlashInfer's kernel, which needs Blackwell."""
    from ..low_latency.test_quantised_dispatch import E2M1

    token_scales = rows.float().abs().amax(1) / (448 * 6)
    blocks = (rows / token_scales[:, None]).nan_to_num().unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2) / 6).to(torch.float8_e4m3fn)
    scaled = (blocks / scales.float()[..., None]).flatten(1)
    codes = torch.bucketize(scaled.abs(), ((E2M1[1:] + E2M1[:-1]) / 2).float()) + 8 * (scaled < 0)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), scales.view(torch.uint8), token_scales


def per_token_nvfp4_round_trip(rank):
    from sglang.srt.layers.moe.token_dispatcher import deepep

    deepep._quantize_per_token_nvfp4 = quantise_per_token  # This process ends soon.
    dispatcher, layer = new_dispatcher(), Layer(rank, 100 + rank)
    for _ in range(2):  # As when weights are loaded again.
        dispatcher.set_quant_config({"dispatcher_output_dtype": "nvfp4", "nvfp4_per_token_activation": True})
    received = dispatcher.dispatch(**layer.inputs)
    scales = received.hidden_states_scale
    rows = from_nvfp4(received.hidden_states, scales) * received.per_token_scale[..., None]
    outputs = layer.run_experts(received._replace(hidden_states=rows, hidden_states_scale=None))
    layer.check(dispatcher.combine(combine_input=outputs), tolerance=0.3)
    return scales.permute(5, 2, 4, 0, 1, 3).is_contiguous()


@pytest.mark.skipif(version("sglang").startswith("0."), reason="no earlier SGLang has that format")
def test_nvfp4_with_a_scale_per_token_is_quantised_on_arrival(launch, tmp_path):
    assert launch(on_schedulers, FLAG, per_token_nvfp4_round_trip, tmp_path, "fork") == [True] * RANKS


def combine_beside_the_gemm(rank):
    """With the arguments of SGLang's `compute_overlap_args`. A thread is the GEMM, which ends late."""
    from sglang.srt.batch_overlap.single_batch_overlap import CombineOverlapArgs

    torch.get_device_module = lambda: torch.cpu  # SGLang takes its streams from it. This process ends soon.
    dispatcher, layer, threshold = new_dispatcher(), Layer(rank, 100), 3
    outputs = layer.run_experts(dispatcher.dispatch(**layer.inputs))
    y = torch.full_like(outputs.hidden_states, torch.nan)
    signal = torch.zeros(len(y) * y.shape[1] // 64, dtype=torch.int32)
    arguments = CombineOverlapArgs(
        True, torch.cpu.Stream(), torch.cpu.Event(), 3, signal, threshold=threshold
    )
    dispatcher.set_overlap_args(arguments, {"block_m": 64, "threshold": threshold})

    def finish():
        y.copy_(outputs.hidden_states)
        signal.fill_(threshold)

    threading.Timer(0.3, finish).start()
    layer.check(dispatcher.combine(combine_input=outputs._replace(hidden_states=y)))


def test_single_batch_overlap_waits_for_the_gemm(launch, tmp_path):
    launch(on_schedulers, f"{FLAG} --enable-single-batch-overlap", combine_beside_the_gemm, tmp_path, "fork")


def load_nvfp4(rank):
    new_dispatcher().set_quant_config({"input_global_scale": torch.ones(1)})


def load_fp16(rank):
    new_dispatcher(torch.float16)


@pytest.mark.parametrize(
    ("options", "body", "message"),
    [
        ("--deepep-dispatcher-output-dtype bf16", load_nvfp4, "take nvfp4, not bf16"),
        ("", load_fp16, "--dtype bfloat16"),
    ],
)
def test_other_formats_are_refused_as_the_model_loads(launch, tmp_path, options, body, message):
    with pytest.raises(ValueError, match=message):
        launch(on_schedulers, f"{FLAG} {options}", body, tmp_path, "fork")


def buffer_sizes(rank):
    buffers = create_buffers(new_dispatcher())
    # On a GPU, the cells for small calls double a buffer as small as this.
    return {"decode": 2 * buffers.decode[0].num_rdma_bytes, "prefill": buffers.prefill[0].num_nvl_bytes}


def load_draft_models(rank):
    sizes = []
    for topk in (TOPK, 1, EXPERTS):
        buffers = create_buffers(new_dispatcher(topk=topk))
        sizes.append((len(buffers.decode), len(buffers.prefill)))
    return sizes


def test_a_later_model_gets_a_new_buffer_only_if_it_needs_more(launch, tmp_path):
    assert launch(on_schedulers, FLAG, load_draft_models, tmp_path, "fork")[0] == [(1, 1), (1, 1), (2, 1)]


def count_a_prefill_and_a_decode(rank):
    from ll_ep_sglang import buffer

    dispatcher, counts = new_dispatcher(), {}
    for name, tokens in {"prefill": 300, "decode": 5}.items():
        set_prefill(name == "prefill")
        layer = Layer(rank, tokens)
        dispatcher.combine(combine_input=layer.run_experts(dispatcher.dispatch(**layer.inputs)))
        counts[name] = int((layer.routing.topk_ids == 0).sum())
    buffer._metrics().close()
    return counts


def scrape_after_steps(command, folder):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    since_1_0 = "sglang.srt.entrypoints.server_utils"
    routes = import_module(since_1_0 if find_spec(since_1_0) else "sglang.srt.utils.common")
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
    counts = on_schedulers(command, count_a_prefill_and_a_decode, folder, "fork")
    routes.add_prometheus_middleware(app := FastAPI())
    with TestClient(app) as client:
        return counts, client.get("/metrics").text


def test_the_schedulers_metrics_are_on_sglangs_own_page(launch, tmp_path):
    options = f"{FLAG} --enable-metrics --deepep-dispatcher-output-dtype bf16"
    counts, page = launch(scrape_after_steps, options, tmp_path)
    for name in ("prefill", "decode"):
        counted = samples_of(page)("expert_tokens_total", buffer=name, rank=0, layer=0, expert=0)
        assert counted == sum(each[name] for each in counts) > 0


def test_ll_ep_size_gives_what_the_plugin_asks_for(launch, tmp_path):
    from ll_ep.tools.engine_size import PAGE_BYTES, engine_sizes
    from ll_ep.tools.models import Model

    plan = engine_sizes("sglang", Model(HIDDEN, EXPERTS, TOPK), 128, RANKS, RANKS, shrink=False)
    for name, asked in launch(on_schedulers, FLAG, buffer_sizes, tmp_path, "fork")[0].items():
        assert 0 <= plan[name] - asked < PAGE_BYTES


def lose_rank_1(rank):
    from sglang.srt.disaggregation.prefill import SchedulerDisaggregationPrefillMixin as Prefill
    from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
    from sglang.srt.runtime_context import get_server_args
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from ll_ep import PeerTimeout

    dispatcher = new_dispatcher()
    create_buffers(dispatcher)
    if rank == 1:
        return None
    given = {
        "server_args": get_server_args(),
        "is_generation": True,
        "spec_algorithm": SpeculativeAlgorithm.NONE,
    }
    fields = inspect.signature(SchedulerOutputStreamer).parameters.values()  # They differ by version.
    needed = {field.name: mock.Mock(return_value=False) for field in fields if field.default is field.empty}
    streamer = SchedulerOutputStreamer(**needed | given)
    streamer.stream_output([], return_logprob=False)
    with pytest.raises(PeerTimeout):
        dispatcher.dispatch(**Layer(rank, 3).inputs)
    # After a replayed graph, this is where it is first raised.
    with pytest.raises(PeerTimeout) as raised:
        streamer.stream_output([], return_logprob=False)
    for send_to_decode_server in [getattr(Prefill, name) for name in vars(Prefill) if name in SENDS]:
        with pytest.raises(PeerTimeout):
            send_to_decode_server(None, None, 1)
    assert sum(name in vars(Prefill) for name in SENDS) == 2
    return list(raised.value.ranks)


def end_a_forward_pass(rank):
    """Whether it waits for the GPU, as one pipeline stage of one or of two."""
    from ll_ep_sglang import buffer
    from sglang.srt.runtime_context import get_parallel

    assert get_parallel().pp_size == 1
    buffer.buffers.decode, waits = [mock.Mock(device=torch.device("cuda"))], []
    for stages in (1, 2):
        stream = mock.Mock()
        with (
            mock.patch.object(buffer, "get_parallel", mock.Mock(return_value=mock.Mock(pp_size=stages))),
            mock.patch.multiple(torch.cuda, current_stream=stream, is_current_stream_capturing=lambda: False),
        ):
            buffer.end_forward()
        waits.append(stream().synchronize.called)
    return [*waits, buffer.buffers.decode[0].check.call_count]


def test_only_a_pipeline_stage_waits_before_it_looks_for_a_fault(launch, tmp_path):
    assert launch(on_schedulers, FLAG, end_a_forward_pass, tmp_path, "fork") == [[False, True, 2]] * 2


def test_a_silent_peer_fails_the_step_and_its_output(launch, tmp_path):
    assert launch(on_schedulers, f"{FLAG} --watchdog-timeout 2", lose_rank_1, tmp_path, "fork") == [[1], None]
