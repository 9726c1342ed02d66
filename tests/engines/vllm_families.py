"""Two-layer checkpoints of other families and quantisations, trained briefly so that few tokens tie.

python -m tests.engines.vllm_families FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from .vllm_models import (
    EXPERTS,
    LAYERS,
    NOT_EXPERTS,
    TOPK,
    VOCABULARY,
    corpus,
    edited,
    experts_weights,
    train,
)

HIDDEN, INTERMEDIATE, CONTEXT, STEPS, LORA_RANK = 512, 256, 1024, 150, 8
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": TOPK,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
SHARED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE, "first_k_dense_replace": 0}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": None, "num_attention_heads": 16, "num_key_value_heads": 16}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": CONTEXT // 4,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
# transformers' name, and other fields.
FAMILIES = {
    "qwen3": ("qwen3_moe", {"num_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE}),
    "deepseek-v2": (
        "deepseek_v2",
        {**SHARED, **LATENT, "n_shared_experts": 2, "n_group": 1, "topk_group": 1},
    ),
    "glm-4.5": ("glm4_moe", {**SHARED, "n_group": 4, "topk_group": 2}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": EXPERTS, "rope_parameters": YARN}),
    "llama-4": (
        "llama4_text",
        {"num_local_experts": EXPERTS, "num_experts_per_tok": 1, "intermediate_size_mlp": INTERMEDIATE},
    ),
    "mixtral": ("mixtral", {"num_local_experts": EXPERTS}),
}


def make_families(folder, steps=STEPS):
    tokenizer, training, _ = corpus()
    for name, (family, fields) in FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | fields)
        with torch.device(training.device):
            model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
            train(model, training, steps, CONTEXT)
        model.bfloat16().save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    add_prediction_layer(folder / "glm-4.5")
    quantise_per_tensor(shutil.copytree(folder / "qwen3", folder / "per-tensor-fp8"))
    quantise_to_int8(shutil.copytree(folder / "qwen3", folder / "int8"))
    make_adapter(folder / "qwen3", folder / "adapter")


def add_prediction_layer(folder):
    """For MTP: a copy of the last layer, which reads the next token's embedding."""
    with edited(folder) as (tensors, config):
        last, norm = f"model.layers.{LAYERS - 1}.", tensors["model.norm.weight"]
        layer = {name.removeprefix(last): each for name, each in tensors.items() if name.startswith(last)}
        layer |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
        layer["eh_proj.weight"] = torch.eye(HIDDEN, 2 * HIDDEN, dtype=norm.dtype)
        layer["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        layer["shared_head.head.weight"] = tensors["lm_head.weight"]
        tensors |= {f"model.layers.{LAYERS}.{name}": each.clone() for name, each in layer.items()}
        config["num_nextn_predict_layers"] = 1


def quantise_per_tensor(folder):
    """With static scales for the activations too, or two ranks would choose others than one does."""
    with edited(folder) as (tensors, config):
        for name in experts_weights(tensors):
            tensors[f"{name}_scale"] = scale = tensors[name].float().abs().max() / 448
            tensors[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)
            tensors[name.replace(".weight", ".input_scale")] = torch.tensor(0.125)
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "ignored_layers": NOT_EXPERTS,
        }


def quantise_to_int8(folder):
    with edited(folder) as (tensors, config):
        for name in experts_weights(tensors):
            tensors[f"{name}_scale"] = scales = tensors[name].float().abs().amax(1, keepdim=True) / 127
            tensors[name] = (tensors[name] / scales).round().to(torch.int8)
        int8 = {"num_bits": 8, "type": "int", "symmetric": True}
        scheme = {
            "targets": ["Linear"],
            "weights": {**int8, "strategy": "channel", "dynamic": False},
            "input_activations": {**int8, "strategy": "token", "dynamic": True},
        }
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "config_groups": {"experts": scheme},
            "ignore": ["lm_head", *NOT_EXPERTS],
        }


def make_adapter(model, folder):
    """It changes the experts alone."""
    tensors, adapter = load_file(model / "model.safetensors"), {}
    for name in experts_weights(tensors):
        outputs, inputs = tensors[name].shape
        for part, size in (("A", (LORA_RANK, inputs)), ("B", (outputs, LORA_RANK))):
            key = f"base_model.model.{name.removesuffix('.weight')}.lora_{part}.weight"
            adapter[key] = (0.1 * torch.randn(size)).bfloat16()
    folder.mkdir()
    save_file(adapter, folder / "adapter_model.safetensors")
    config = {
        "r": LORA_RANK,
        "lora_alpha": LORA_RANK,
        "target_modules": ["gate_proj", "up_proj", "down_proj"],
    }
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **config}))


if __name__ == "__main__":
    make_families(Path(sys.argv[1]))
