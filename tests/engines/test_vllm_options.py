"""The vLLM plugin's flag and options, with vLLM's own parser and configuration."""

import inspect
import json
import re
import subprocess
import sys
from unittest import mock

import pytest

from .vllm_cpu import FLAG, arguments_of, configure

# isort: split
from ll_ep_vllm import configuration, patches
from ll_ep_vllm.options import Options
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.utils.argparse_utils import FlexibleArgumentParser

WITHOUT_FLAG = [*FLAG[2:], "--enable-expert-parallel"]
TOLERANT = ["--enable-fault-tolerance", "--data-parallel-rank", "0"]


def given(**options):
    return ["--additional-config", json.dumps(options)]


@pytest.fixture
def warnings():
    with mock.patch.object(configuration, "logger") as logger:
        yield lambda: [call.args[0] % call.args[1:] for call in logger.warning.call_args_list]


def test_the_flag_turns_on_what_it_needs(model, warnings):
    config = configure(model, *FLAG, *given(mine=1))
    assert config.parallel_config.enable_expert_parallel
    assert config.additional_config == {"mine": 1, "ep_backend": "ll_ep"}
    assert not warnings()


@pytest.mark.parametrize("key", ["ep_backend", "ep-backend"])
@pytest.mark.parametrize("name", ["ll_ep", "ll-ep", "LL_EP"])
def test_the_python_equivalent(model, key, name):
    """LLM(...) hands its keywords to EngineArgs."""
    arguments = EngineArgs(
        model, skip_tokenizer_init=True, data_parallel_size=2, additional_config={key: name}
    )
    assert arguments.create_engine_config().parallel_config.all2all_backend == "deepep_low_latency"
    assert arguments_of(model, "--ep-backend", name).additional_config == {"ep_backend": "ll_ep"}


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--max-num-seqs", "2048"],
        ["--max-num-batched-tokens", "100000"],
        ["--performance-mode", "throughput"],
        ["--all2all-backend", "deepep_low_latency"],
    ],
)
def test_vllms_defaults_stay_as_they_are(model, flags):
    def defaults(config):
        scheduler, compilation = config.scheduler_config, config.compilation_config
        sizes = scheduler.max_num_batched_tokens, scheduler.max_num_seqs, scheduler.async_scheduling
        return *sizes, compilation.mode, compilation.cudagraph_mode, compilation.cudagraph_capture_sizes

    arguments = arguments_of(model, *FLAG, *flags)
    expected = defaults(arguments_of(model, *WITHOUT_FLAG, *flags).create_engine_config())
    assert (
        defaults(arguments.create_engine_config()) == expected == defaults(arguments.create_engine_config())
    )
    assert (expected[0] == 256) == ("deepep_low_latency" in flags)


def test_the_flag_wins_over_another_backend(model, warnings):
    config = configure(model, *FLAG, "--all2all-backend", "deepep_high_throughput")
    assert config.parallel_config.all2all_backend == "deepep_low_latency"
    assert warnings() == ["--ep-backend ll_ep takes the place of --all2all-backend deepep_high_throughput"]


def test_the_flag_wins_over_a_fused_kernel(model, warnings):
    assert configure(model, *FLAG, "--moe-backend", "deep_gemm_mega_moe").kernel_config.moe_backend == "auto"
    (warning,) = warnings()
    assert "deep_gemm_mega_moe" in warning and "may be slower" in warning


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ([], "--data-parallel-size 2"),
        (["-tp", "4", "-ep"], "--data-parallel-size 4 in place of --tensor-parallel-size 4"),
    ],
)
def test_with_no_all_to_all_the_server_stays_as_it_is(model, flags, remedy, warnings):
    def chosen(config):
        parallel = config.parallel_config
        return parallel.all2all_backend, parallel.enable_expert_parallel, config.additional_config

    assert chosen(configure(model, *FLAG[:2], *flags, *given(ep_layout="token"))) == chosen(
        configure(model, *flags)
    )
    (warning,) = warnings()
    assert warning.startswith("ll_ep is idle") and warning.endswith(remedy)


def test_ranks_of_the_llm_class_come_from_the_environment(model, monkeypatch):
    monkeypatch.setenv("VLLM_DP_SIZE", "2")
    arguments = EngineArgs(model, skip_tokenizer_init=True, additional_config={"ep_backend": "ll_ep"})
    assert arguments.create_engine_config().parallel_config.enable_expert_parallel


def test_an_option_without_the_flag_is_pointed_out(model, warnings):
    assert not configure(model, *given(ep_timeout_s=9, ep_size=2)).parallel_config.enable_expert_parallel
    assert warnings() == ["ep_timeout_s will do nothing without --ep-backend ll_ep"]


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ([], 300),
        (given(ep_timeout_s=2.5), 2.5),
        (TOLERANT, 60),
        ([*TOLERANT, "--fault-tolerance-config", '{"engine_recovery_timeout_sec": 30}'], 15),
        pytest.param(
            ["--all2all-timeout-seconds", "7"],
            7,
            marks=pytest.mark.skipif(
                not hasattr(EngineArgs, "all2all_timeout_seconds"), reason="from vLLM 0.36"
            ),
        ),
    ],
)
def test_the_timeout(model, flags, seconds):
    config = configure(model, *FLAG, *flags)
    assert Options.read(config.additional_config).timeout_for(config.parallel_config) == seconds


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (given(ep_backend="llep"), "did you mean 'll_ep'"),
        (given(ep_bakend="ll_ep"), "did you mean 'ep_backend'"),
        (given(backend="ll-ep"), "did you mean 'ep_backend'"),
        ([*FLAG, *given(ep_timeout=9)], "no option 'ep_timeout': did you mean 'ep_timeout_s'"),
        ([*FLAG, *given(timeout_s=9)], "did you mean 'ep_timeout_s'"),
        ([*FLAG, *given(ep_cap=9)], "did you mean 'ep_decode_cap'"),
        ([*FLAG, *given(ep_layout="row")], "pass one of"),
        ([*FLAG, *given(ep_layout="token"), "--moe-backend", "batched_triton"], "pass only one"),
        *(
            ([*FLAG, *given(ep_timeout_s=bad)], "pass a positive number")
            for bad in ("9", True, 0, 1e-3, float("nan"))
        ),
        ([*FLAG, *TOLERANT, *given(ep_timeout_s=120)], "recovery gives up after 120"),
        *(([*FLAG, *given(ep_decode_cap=bad)], "pass a whole number") for bad in ("8", True, 0, 1.5, 65537)),
        ([*FLAG, "--enable-elastic-ep"], "does not support --enable-elastic-ep"),
        ([*FLAG, "--dtype", "float32"], "pass --dtype bfloat16"),
    ],
)
def test_what_cannot_work_is_refused(model, flags, remedy):
    with pytest.raises(ValueError, match=remedy):
        configure(model, *flags)


def test_a_missing_seam_stops_only_the_flag(model, monkeypatch):
    configure(model)  # vLLM itself imports that name on the way.
    monkeypatch.delattr(all2all_utils, "maybe_make_prepare_finalize")
    with pytest.raises(ValueError, match=r"install vLLM 0\.34, 0\.35 or 0\.36"):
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
    assert re.search(rf"{seam}.*install vLLM 0\.34, 0\.35 or 0\.36", capsys.readouterr().err)


def test_unselected_it_changes_nothing_and_imports_nothing(model):
    script = (
        f"import sys, torch, {__name__} as t; c = t.configure(sys.argv[1], '--data-parallel-size', '2')\n"
        "print(c.parallel_config.all2all_backend, c.additional_config, 'll_ep_vllm' in sys.modules,"
        " 'll_ep' in sys.modules, torch.cuda.is_initialized())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, model], text=True)
    assert printed.splitlines()[-1] == "allgather_reducescatter {} True False False"
