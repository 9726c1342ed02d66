"""`ll-ep size`, and the models that it and the benchmark take."""

import json
import tomllib

import pytest
import transformers

import ll_ep
from ll_ep.tools import cli
from ll_ep.tools.models import PRESETS, Model, find_model
from ll_ep.tools.size import sizes_at

from ..harness.commands import ROOT, refusal_of
from ..harness.ranks import on_ranks
from ..harness.token_trips import TokenTrip
from ..harness.trips import Case, Trip

CELLS_BYTES = 10 << 20


def sizes(capsys, *arguments):
    assert cli.main(["size", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)["bytes"]


@pytest.mark.parametrize(("preset", "deep_ep_mib"), [("deepseek-v3", 1820), ("qwen3-235b", 520)])
def test_one_node_needs_the_size_hints_and_the_cells(preset, deep_ep_mib, capsys):
    (found,) = sizes(capsys, "--model", preset, "--ranks", 8)
    hidden, experts, topk = PRESETS[preset]
    hint = ll_ep.Buffer.get_low_latency_rdma_size_hint
    assert found["ll_ep"] == hint(128, hidden, 8, experts, num_topk=topk) + CELLS_BYTES
    assert found["ll_ep_any_topk"] == hint(128, hidden, 8, experts) + CELLS_BYTES
    assert found["deep_ep"] >> 20 == deep_ep_mib


@pytest.mark.parametrize("shrink", [False, True])
@on_ranks(4)
def test_the_sizes_are_those_of_a_real_buffer_and_its_outputs(rank, shrink):
    case = Case(hidden=2048, experts=16, topk=4, cap=128, tokens=(1,) * 4)
    found = sizes_at(
        Model(case.hidden, case.experts, case.topk), case.cap, 4, rank.ranks_per_node or 4, shrink
    )
    buffer = rank.buffer(case, enable_shrink=shrink)
    if buffer.backend == "cuda":
        assert 0 <= buffer.nbytes - found["ll_ep"] <= 2 << 20  # The driver rounds up to its page.
    experts, tokens = Trip(buffer, case).run(), TokenTrip(buffer, case).run()
    assert found["expert_major_outputs"] == sum(each.nbytes for each in experts.received)
    assert found["token_major_outputs"] == sum(
        each.nbytes for each in (*tokens.rows, tokens.ids, tokens.weights)
    )


def test_nvshmem_s_own_memory_counts_across_nodes(capsys):
    one_node, two, eight = sizes(capsys, "--engine", "vllm", "--ranks", 8, 16, 64)
    assert one_node["nvshmem"] == 0 and 64 << 20 < two["nvshmem"] < eight["nvshmem"] < 256 << 20
    assert two["total"] == two["decode"] + two["prefill"] + two["nvshmem"]
    assert sizes(capsys, "--ranks", 16)[0]["nvshmem"] == two["nvshmem"]


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"ll-ep {declared}\n"


def test_an_engine_s_table(capsys):
    assert cli.main(["size", "--engine", "vllm", "--ranks", "8"]) == 0
    title, _, row = capsys.readouterr().out.splitlines()
    assert "a decode cap of 256" in title and row.split() == ["8", "126", "76", "0", "202"]
    assert "leave out --shrink" in refusal_of(capsys, "size", "--engine", "sglang", "--shrink")


def test_the_table(capsys):
    assert cli.main(["size", "--model", "Mixtral", "--ranks", "3", "8", "--cap", "64"]) == 0
    title, _, _, uneven, even, *notes = capsys.readouterr().out.splitlines()
    assert "hidden 4096, 8 experts, top-2, at most 64 tokens" in title
    assert uneven.split()[4] == "-" and "divide" in notes[-1]
    assert even.split()[4] == "16"


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("deepseek_v3", {"hidden_size": 512, "n_routed_experts": 24, "num_experts_per_tok": 3}),
        ("mixtral", {"hidden_size": 512, "num_local_experts": 24, "num_experts_per_tok": 3}),
        ("qwen3_moe", {"hidden_size": 512, "num_experts": 24, "num_experts_per_tok": 3}),
        ("ernie4_5_moe", {"hidden_size": 512, "num_attention_heads": 8, "moe_num_experts": 24, "moe_k": 3}),
        ("longcat_flash", {"hidden_size": 512, "n_routed_experts": 24, "moe_topk": 3}),
        ("hunyuan_v1_moe", {"hidden_size": 512, "num_experts": 24, "moe_topk": [2, 3]}),
        ("nemotron_h", {"moe_latent_size": 512, "n_routed_experts": 24, "num_experts_per_tok": 3}),
        ("dbrx", {"d_model": 512, "ffn_config": {"moe_num_experts": 24, "moe_top_k": 3}}),
        ("llama4", {"text_config": {"hidden_size": 512, "num_local_experts": 24, "num_experts_per_tok": 3}}),
    ],
)
def test_each_family_names_its_fields_differently(family, fields, tmp_path):
    transformers.AutoConfig.for_model(family, **fields).save_pretrained(tmp_path)
    assert find_model(str(tmp_path)) == find_model(str(tmp_path / "config.json")) == (512, 24, 3)


K2 = {"model_type": "kimi_k2", "hidden_size": 7168, "n_routed_experts": 384, "num_experts_per_tok": 8}
K3 = {
    "model_type": "kimi_linear",
    "hidden_size": 7168,
    "routed_expert_hidden_size": 3584,
    "num_experts": 896,
    "num_experts_per_token": 16,
}


@pytest.mark.parametrize(
    ("preset", "fields"),
    [
        ("kimi-k2", K2),
        ("kimi-k2", {"model_type": "kimi_k25", "text_config": K2}),
        ("kimi-k3", K3),
        ("kimi-k3", {"model_type": "kimi_k3", "text_config": K3}),
        ("longcat", {"hidden_size": 6144, "n_routed_experts": 512, "moe_topk": 12}),
    ],
)
def test_a_family_with_its_own_code_is_read_without_running_it(preset, fields, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**fields, "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text("raise SystemExit('the code ran')")
    assert find_model(str(tmp_path)) == PRESETS[preset]


MOE = {"hidden_size": 512, "num_experts": 24, "num_local_experts": 24, "num_experts_per_tok": 3}


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"model_type": "nemotron_h", "hidden_size": 512, "hybrid_override_pattern": "M-M*-"}, "no layer"),
        ({**MOE, "model_type": "nemotron_h", "layers_block_type": ["mlp", "full_attention"]}, "no layer"),
        (
            {**MOE, "model_type": "deepseek_v3", "num_hidden_layers": 3, "first_k_dense_replace": 3},
            "no layer",
        ),
        ({**MOE, "model_type": "qwen3_moe", "num_hidden_layers": 2, "mlp_only_layers": [0, 1]}, "no layer"),
        ({**MOE, "model_type": "doge", "is_moe": False}, "no layer"),
        ({**MOE, "model_type": "llama4_text", "moe_layers": []}, "no layer"),
        ({"model_type": "mixtral", "num_local_experts": 24, "num_experts_per_tok": 3}, "'hidden_size')"),
        ({"model_type": "qwen3_moe", "hidden_size": 512, "num_experts_per_tok": 3}, "'num_experts'"),
        ({"model_type": "llama4", "text_config": {"hidden_size": 512, "num_local_experts": 4}}, "'moe_topk'"),
    ],
)
def test_no_size_comes_from_a_class_s_defaults_or_a_dense_model(fields, text, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert text in refusal_of(capsys, "size", "--model", tmp_path)


def test_a_flag_supplies_what_the_config_leaves_out(tmp_path):
    fields = {"model_type": "mixtral", "num_local_experts": 24, "num_experts_per_tok": 3}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert find_model(str(tmp_path), hidden=64) == (64, 24, 3)


def test_three_flags_need_no_readable_config(tmp_path, capsys):
    (tmp_path / "config.json").write_text("[1]")
    assert "cannot read it" in refusal_of(capsys, "size", "--model", tmp_path, "--hidden", 4096)
    flags = ["--hidden", 4096, "--experts", 8, "--topk", 2]
    assert sizes(capsys, "--model", tmp_path, *flags) == sizes(capsys, "--model", "mixtral")


def test_what_has_no_size_is_refused(tmp_path, capsys):
    for arguments, text in [
        (["--model", tmp_path / "nowhere"], "is no preset, and transformers cannot read it"),
        (["--hidden", 100], "multiple of 8"),
        (["--experts", 4], "top-k is 8, but must be from 1 to 4"),
        (["--ranks", 8, 300], "from 1 to 256"),
    ]:
        assert text in refusal_of(capsys, "size", *arguments)
    transformers.GPT2Config().save_pretrained(tmp_path)
    assert "sets none of ('n_routed_experts'" in refusal_of(capsys, "size", "--model", tmp_path)
