"""Small seeded checkpoints for vLLM."""

import json
import socket

import torch
import transformers
from safetensors.torch import load_file, save_file

LAYERS, EXPERTS, TOPK, VOCABULARY, BLOCK = 2, 8, 4, 1024, 128


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def make_config(hidden):
    return transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        dtype="bfloat16",
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        moe_intermediate_size=256,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=EXPERTS,
        num_experts_per_tok=TOPK,
        norm_topk_prob=True,
        max_position_embeddings=512,
    )


def save_model(folder, hidden, block_fp8=False):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(make_config(hidden), dtype=torch.bfloat16).save_pretrained(
        folder
    )
    if block_fp8:
        quantise_experts(folder)
    return folder


def quantise_experts(folder):
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        blocks = tensors[name].float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(tensors[name].shape)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, folder / "model.safetensors")
    others = ["mlp.gate", *(f"self_attn.{each}_proj" for each in "qkvo")]
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": [f"model.layers.{layer}.{name}" for layer in range(LAYERS) for name in others],
    }
    (folder / "config.json").write_text(json.dumps(config))
