"""Small checkpoints for vLLM. `python -m tests.engines.vllm_models FOLDER` makes them all."""

import itertools
import json
import math
import shutil
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

LAYERS, EXPERTS, TOPK, VOCABULARY, BLOCK = 2, 8, 2, 4096, 128
HIDDEN, CONTEXT = 1024, 8192 + 256
STEPS, STEP_TOKENS = 400, 2 * CONTEXT
NOT_EXPERTS = [
    f"model.layers.{layer}.{name}"
    for layer in range(LAYERS)
    for name in ("mlp.gate", *(f"self_attn.{each}_proj" for each in "qkvo"))
]


def make_config(hidden):
    return transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        dtype="bfloat16",
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        moe_intermediate_size=768,  # Up to 512, vLLM would not use DeepGEMM.
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=EXPERTS,
        num_experts_per_tok=TOPK,
        norm_topk_prob=True,
        max_position_embeddings=CONTEXT,
    )


def make_models(folder, steps=STEPS):
    """A model trained on Python's manual and standard library, two altered copies, and a random model."""
    tokenizer, training, held_out = corpus()
    torch.manual_seed(0)
    with torch.device(training.device):
        model = transformers.AutoModelForCausalLM.from_config(
            make_config(HIDDEN), dtype=torch.float32, experts_implementation="eager"
        )
        train(model, training, steps)
        figures = evaluate(model, held_out)
    untrained = transformers.AutoModelForCausalLM.from_config(make_config(2880), dtype=torch.bfloat16)
    for name, each in {"bf16": model.bfloat16(), "hidden-2880": untrained}.items():
        each.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    quantise_experts(shutil.copytree(folder / "bf16", folder / "fp8"))
    drop_half_of_the_experts(shutil.copytree(folder / "bf16", folder / "half"))
    (folder / "figures.json").write_text(json.dumps(figures))
    return figures


def corpus():
    """A tokenizer, the tokens to train on, and those that are held out."""
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [*topics.values(), *(path.read_text() for path in library)]
    tokenizer = train_tokenizer(texts)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return tokenizer, *(
        torch.tensor([token for ids in tokenizer(part)["input_ids"] for token in ids], device=device)
        for part in ([text for number, text in enumerate(texts) if number % 20], texts[::20])
    )


def train_tokenizer(texts):
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator(texts, VOCABULARY, special_tokens=["<|endoftext|>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(pairs.to_str()), eos_token="<|endoftext|>"
    )


def forward(model, tokens, length, **options):
    starts = torch.randint(len(tokens) - length, (STEP_TOKENS // length, 1))
    batch = tokens[starts + torch.arange(length)]
    with torch.autocast(tokens.device.type, torch.bfloat16):
        return model(batch, labels=batch, use_cache=False, **options)


def train(model, tokens, steps, context=CONTEXT):
    """With no loss that balances the experts, so that the routing becomes as uneven as it likes."""
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1.5e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        forward(model, tokens, 256 if step % 4 else context).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


@torch.no_grad()
def evaluate(model, tokens):
    router_logits = forward(model, tokens, 256, output_router_logits=True).router_logits
    loads = [
        logits.topk(TOPK).indices.flatten().bincount(minlength=EXPERTS).float() for logits in router_logits
    ]
    return {
        "loss": forward(model, tokens, 256).loss.item(),
        "chance": math.log(VOCABULARY),
        "busiest_over_mean": [(load.max() / load.mean()).item() for load in loads],
    }


@contextmanager
def edited(folder):
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    yield tensors, config
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def experts_weights(tensors):
    return [name for name in tensors if ".experts." in name]


def drop_half_of_the_experts(folder):
    """What the model would compute if the second of two ranks sent nothing back."""
    with edited(folder) as (tensors, _):
        for layer, expert in itertools.product(range(LAYERS), range(EXPERTS // 2, EXPERTS)):
            tensors[f"model.layers.{layer}.mlp.experts.{expert}.down_proj.weight"].zero_()


def quantise_experts(folder):
    with edited(folder) as (tensors, config):
        for name in experts_weights(tensors):
            blocks = tensors[name].float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(tensors[name].shape)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "ignored_layers": NOT_EXPERTS,
        }


if __name__ == "__main__":
    print(make_models(Path(sys.argv[1])))
