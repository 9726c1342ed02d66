"""The serve commands of vLLM's published recipes, with the flag added and nothing taken away."""

import shlex
from unittest.mock import Mock

import pytest
import transformers

from .models import MODELS
from .vllm_cpu import configure

COMMANDS = """
DeepSeek-V3 -dp 8 -ep
DeepSeek-V3 -tp 8 -ep
DeepSeek-V3 -dp 8 -ep --speculative-config '{"method":"mtp","num_speculative_tokens":1}'
DeepSeek-V3 -dp 8 -ep --enable-dbo --enable-eplb --eplb-config '{"num_redundant_experts":32}'
DeepSeek-V3 -dp 8 -ep --all2all-backend deepep_high_throughput
DeepSeek-V3 -dp 4 -ep --all2all-backend flashinfer_nvlink_one_sided --kv-cache-dtype fp8
Kimi-K2 -dp 16 -dpl 8 -ep --max-num-batched-tokens 8192 --max-num-seqs 256
Kimi-K2 -dp 16 -dpl 8 -ep --data-parallel-hybrid-lb -cc '{"cudagraph_mode":"FULL_DECODE_ONLY"}'
Qwen3 -dp 2 -tp 4 -ep
Qwen3 -tp 8 -ep --async-scheduling --max-num-batched-tokens 32768
Qwen3 -dp 8 -ep --moe-backend deep_gemm --max-num-batched-tokens 8192
Qwen3 -dp 4 -pp 2 -ep
Qwen3 -dp 2 -ep --enable-lora
Qwen3 -dp 2 -ep --dtype float16 --quantization fp8
Qwen3 -dp 2 -ep --speculative-config '{"method":"ngram","num_speculative_tokens":3}'
GLM-4.5 -tp 4 -ep -cc '{"cudagraph_mode":"PIECEWISE"}'
gpt-oss -dp 4 -ep
Llama-4 -dp 2 -tp 4 -ep
Mixtral -dp 2 -ep --enforce-eager
"""


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """vLLM's CPU platform refuses EPLB, and turns chunked prefill off for DeepSeek's attention."""
    from vllm.config import ModelConfig, parallel
    from vllm.platforms import current_platform

    # Older versions ask for the kind of device.
    answers = {"supports_eplb": lambda: True, "is_cuda_alike": lambda: True}
    monkeypatch.setattr(parallel, "current_platform", Mock(wraps=current_platform, **answers))
    monkeypatch.setattr(ModelConfig, "use_mla", False)


def outcome(folder, flags):
    config = configure(folder, *flags)
    return config.parallel_config.all2all_backend, config.scheduler_config.max_num_batched_tokens


@pytest.mark.parametrize("command", COMMANDS.strip().splitlines())
def test_the_flag_refuses_nothing_and_keeps_the_step_size(command, tmp_path):
    name, *flags = shlex.split(command)
    family, architecture, fields = MODELS[name]
    config = transformers.AutoConfig.for_model(
        family, architectures=[architecture], dtype="bfloat16", **fields
    )
    config.save_pretrained(tmp_path)
    backend, step = outcome(str(tmp_path), flags)
    expected = "deepep_low_latency" if "-dp" in flags else backend
    assert outcome(str(tmp_path), [*flags, "--ep-backend", "ll_ep"]) == (expected, step)
