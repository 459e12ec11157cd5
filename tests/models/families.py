"""A tiny model of each family, as `make_model` takes it."""

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 0.6,
    "attention_multiplier": 0.05,
}
GRANITE_4 = GRANITE | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 4}
WINDOWS = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA = WINDOWS | {"sliding_window": 150, "query_pre_attn_scalar": 100}
GEMMA_3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
}
OLMO_3_ROPE = GEMMA_3_ROPE | {"full_attention": YARN | {"original_max_position_embeddings": 256}}
WIDE = {"head_dim": 256, "num_key_value_heads": 1, "num_attention_heads": 2}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
SHARED = EXPERTS | {"moe_intermediate_size": 44, "shared_expert_intermediate_size": 40}
MAMBA = GRANITE | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 3,
    "mamba_d_head": 64,
    "mamba_d_state": 32,
    "mamba_chunk_size": 64,
    "shared_intermediate_size": 72,
}
GLM = {"n_routed_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 44, "routed_scaling_factor": 2.5}


def long_rope(head_dim, turned):
    pairs = int(head_dim * turned) // 2
    factors = {"long_factor": [1 + i / 2 for i in range(pairs)], "short_factor": [1 + i / 50 for i in range(pairs)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": turned, **factors}
    sizes = {"hidden_size": 2 * head_dim, "num_attention_heads": 2, "head_dim": head_dim}
    return sizes | {"rope_parameters": rope, "original_max_position_embeddings": 128}


MODELS = {
    "llama": ("llama", {}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"head_dim": 128, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "llama, linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral, sharded": ("mistral", {"shard": "200KB", "num_key_value_heads": 1}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN | {"original_max_position_embeddings": 256}}),
    "qwen3": ("qwen3", {"head_dim": 128, "num_key_value_heads": 4}),
    "ministral": ("ministral", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 140}),
    "phi-4": ("phi3", {}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "olmo 2": ("olmo2", {}),
    "granite 3": ("granite", GRANITE),
    "granite 4": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "rope"}),
    "granite 4, no RoPE": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "nope"}),
    "mixtral": ("mixtral", {"shard": "500KB"}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 44, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "olmoe": ("olmoe", EXPERTS | {"hidden_size": 256}),
    "granite-moe": ("granitemoe", GRANITE),
    "qwen3, heads of 80": ("qwen3", {"head_dim": 80, "attention_bias": True}),
    "phi-3, heads of 96": ("phi3", long_rope(96, 1.0) | {"sliding_window": 200}),
    "phi-4-mini": ("phi3", long_rope(64, 0.75)),
    "smollm3, yarn": ("smollm3", {"no_rope_layers": [1, 0], "rope_parameters": OLMO_3_ROPE["full_attention"]}),
    "glm-4.5": ("glm4_moe", GLM | {"attention_bias": True, "use_qk_norm": True}),
    "mistral small 3": ("mistral", {"wrapper": "mistral3", "sliding_window": None}),
    "mistral, windowed": ("mistral", {"sliding_window": 200}),
    "olmo 3": ("olmo3", WINDOWS | {"sliding_window": 256, "rope_parameters": OLMO_3_ROPE}),
    "olmo 3, with two groups of windows": (
        "olmo3",
        {"num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 16, "sliding_window": 128},
    ),
    "gemma 2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}),
    "gemma 3": (
        "gemma3_text",
        GEMMA | {"wrapper": "gemma3", **WIDE, "query_pre_attn_scalar": 400, "rope_parameters": GEMMA_3_ROPE},
    ),
    "gpt-oss": ("gpt_oss", WINDOWS | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}),
    "qwen3-next": ("qwen3_next", DELTA | SHARED),
    "qwen3.5": ("qwen3_5_text", DELTA | {"wrapper": "qwen3_5", **WIDE, "tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA | SHARED | {"wrapper": "qwen3_5_moe", "head_dim": 256}),
    "granite 4 h": ("granitemoehybrid", MAMBA | {"num_local_experts": 0}),
    "granite 4 h, moe": ("granitemoehybrid", MAMBA | {"num_local_experts": 5, "intermediate_size": 40}),
}
