"""The families of the published recipes: transformers' name, the architecture, and other fields."""

MODELS = {
    "DeepSeek-V3": ("deepseek_v3", "DeepseekV3ForCausalLM", {"num_nextn_predict_layers": 1}),
    "Kimi-K2": (
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        {"n_routed_experts": 384, "n_group": 1, "topk_group": 1},
    ),
    "Qwen3": ("qwen3_moe", "Qwen3MoeForCausalLM", {}),
    "GLM-4.5": ("glm4_moe", "Glm4MoeForCausalLM", {}),
    "gpt-oss": ("gpt_oss", "GptOssForCausalLM", {}),
    "Llama-4": ("llama4_text", "Llama4ForCausalLM", {}),
    "Mixtral": ("mixtral", "MixtralForCausalLM", {}),
}
