"""The shape of a model's MoE traffic, from a preset or from its config.json."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple


class Model(NamedTuple):
    hidden: int
    experts: int
    topk: int

    def __str__(self) -> str:
        return f"hidden {self.hidden}, {self.experts} experts, top-{self.topk}"


PRESETS = {
    "deepseek-v2-lite": Model(2048, 64, 6),
    "deepseek-v3": Model(7168, 256, 8),
    "glm-4.5": Model(5120, 160, 8),
    "gpt-oss-20b": Model(2880, 32, 4),
    "gpt-oss-120b": Model(2880, 128, 4),
    "kimi-k2": Model(7168, 384, 8),
    "kimi-k3": Model(3584, 896, 16),
    "longcat": Model(6144, 512, 12),
    "mixtral": Model(4096, 8, 2),
    "qwen3-30b": Model(2048, 128, 8),
    "qwen3-235b": Model(4096, 128, 8),
    "qwen3-next": Model(2048, 512, 10),
}

# transformers resolves a family's own aliases, but the families share no one name. The first that is set
# counts. A latent MoE sends rows that are narrower than the model's.
FIELDS = (
    ("routed_expert_hidden_size", "moe_latent_size", "hidden_size"),
    ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"),
    ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts"),
)
# Where a model of several parts keeps the config of its language model.
TEXT_PARTS = ("text_config", "llm_config", "language_config")


def find_model(name: str) -> Model:
    """`name` is a preset, a config.json, its folder, or a model on the hub."""
    if preset := PRESETS.get(name.lower()):
        return preset
    remedy = f"name one of {', '.join(PRESETS)}, or pass --hidden, --experts and --topk instead"
    if find_spec("transformers") is None:
        raise ValueError(f"{name} is no preset, and a config needs transformers: install that, or {remedy}")
    try:
        sizes = _sizes_in(_read_config(name))
    except Exception as error:  # Each family's checks raise what they like.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name} is no preset, and transformers cannot read it ({reason}): {remedy}"
        ) from None
    if not all(sizes):
        raise ValueError(f"the config of {name} sets none of {FIELDS[sizes.index(0)]}: {remedy}")
    return Model(*sizes)


def _read_config(name: str) -> Any:
    """Neither way runs a model's own code. Only a family that transformers knows has defaults and aliases."""
    import transformers

    fields, _ = transformers.PretrainedConfig.get_config_dict(name)
    if not fields:
        raise ValueError("it has no config.json, or an empty one")
    text_fields = next(filter(None, map(fields.get, TEXT_PARTS)), fields)
    if all(
        family in transformers.CONFIG_MAPPING
        for family in (fields.get("model_type"), text_fields.get("model_type") or fields.get("model_type"))
    ):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
    return SimpleNamespace(**text_fields)


def _sizes_in(config: Any) -> list[int]:
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    parts = [getattr(layer, "ffn_config", None) for layer in layers]
    return [
        max(_first_set((layer, part), names) for layer, part in zip(layers, parts, strict=True))
        for names in FIELDS
    ]


def _first_set(configs: Iterable[Any], names: tuple[str, ...]) -> int:
    """The largest, where there is a value for each layer. Zero if there is none."""
    values = (getattr(config, name, None) for config in configs for name in names)
    value = next(filter(None, values), 0)
    return int(max(value) if isinstance(value, list | tuple) else value)
