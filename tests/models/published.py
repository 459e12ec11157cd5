"""The shapes of published models, spelled as their config.json files spell them, and their billions of parameters."""


def config(model_type, hidden, ffn, layers, heads, vocab, positions, **fields):
    sizes = {"hidden_size": hidden, "intermediate_size": ffn, "num_hidden_layers": layers, "vocab_size": vocab}
    sizes |= dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=False))
    return {"model_type": model_type, "torch_dtype": "bfloat16", "max_position_embeddings": positions} | sizes | fields


def wrapped(model_type, architecture, text):
    outer = {"model_type": model_type, "architectures": [f"{architecture}ForConditionalGeneration"]}
    return outer | {"torch_dtype": text.pop("torch_dtype"), "text_config": text}


def long_rope(pairs):
    scaling = {"type": "longrope", "long_factor": [4.0] * pairs, "short_factor": [1.0] * pairs}
    return {"rope_scaling": scaling, "original_max_position_embeddings": 4096, "sliding_window": 262144}


def yarn(factor, original, **fields):
    return {
        "rope_scaling": {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **fields}
    }


def delta_rule(heads):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
    return sizes | {"linear_num_key_heads": 16, "linear_num_value_heads": heads, "full_attention_interval": 4}


def experts(count, active, width):
    sizes = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return sizes | {"num_experts": count, "num_experts_per_tok": active}


SLIDING, FULL, TIED = ["sliding_attention"], ["full_attention"], {"tie_word_embeddings": True}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
QWEN_3_5 = {"rope_parameters": MROPE | {"mrope_interleaved": True}, "attn_output_gate": True}
GRANITE_4 = TIED | {"mamba_d_state": 128, "mamba_n_heads": 48, "mamba_n_groups": 1, "position_embedding_type": "nope"}

PUBLISHED = {
    "granite-3.3-8b": (
        8.2,
        config("granite", 4096, 12800, 40, (32, 8), 49159, 131072, attention_multiplier=0.0078125, **TIED),
    ),
    "granite-4.0-h-350m": (
        0.34,
        config(
            "granitemoehybrid",
            768,
            2048,
            32,
            (12, 4),
            100352,
            32768,
            **GRANITE_4,
            mamba_d_head=32,
            num_local_experts=0,
            shared_intermediate_size=2048,
            layer_types=["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
        ),
    ),
    "granite-4.0-h-tiny": (
        6.9,
        config(
            "granitemoehybrid",
            1536,
            512,
            40,
            (12, 4),
            100352,
            131072,
            **GRANITE_4,
            mamba_d_head=64,
            num_local_experts=64,
            num_experts_per_tok=6,
            shared_intermediate_size=1024,
            layer_types=(["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        ),
    ),
    "SmolLM3-3B": (3.1, config("smollm3", 2048, 11008, 36, (16, 4), 128256, 65536, no_rope_layer_interval=4, **TIED)),
    "OLMo-2-1B": (1.5, config("olmo2", 2048, 8192, 16, (16, 16), 100352, 4096, rope_theta=5e5)),
    "Olmo-3-7B": (
        7.3,
        config(
            "olmo3",
            4096,
            11008,
            32,
            (32, 32),
            100278,
            65536,
            **yarn(8.0, 8192),
            rope_theta=5e5,
            sliding_window=4096,
            layer_types=(SLIDING * 3 + FULL) * 8,
        ),
    ),
    "Phi-3-mini-4k": (3.8, config("phi3", 3072, 8192, 32, (32, 32), 32064, 4096, sliding_window=2047)),
    "Phi-4-mini": (
        3.8,
        config("phi3", 3072, 8192, 32, (24, 8), 200064, 131072, **long_rope(48), partial_rotary_factor=0.75, **TIED),
    ),
    "Mistral-7B-v0.1": (7.2, config("mistral", 4096, 14336, 32, (32, 8), 32000, 32768, sliding_window=4096)),
    "Ministral-8B": (
        8.0,
        config(
            "mistral",
            4096,
            12288,
            36,
            (32, 8, 128),
            131072,
            32768,
            sliding_window=32768,
            layer_types=(FULL + SLIDING * 3) * 9,
        ),
    ),
    "Mistral-Small-3.2": (
        23.6,
        wrapped(
            "mistral3",
            "Mistral3",
            config("mistral", 5120, 32768, 40, (32, 8, 128), 131072, 131072, sliding_window=None, rope_theta=1e9)
            | {"tie_word_embeddings": False},
        )
        | {"tie_word_embeddings": False},
    ),
    "GLM-4.5-Air": (
        107,
        config(
            "glm4_moe",
            4096,
            10944,
            46,
            (96, 8, 128),
            151552,
            131072,
            partial_rotary_factor=0.5,
            attention_bias=True,
            n_routed_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=1408,
            n_group=1,
            topk_group=1,
        ),
    ),
    "gemma-2-9b": (
        9.2,
        config(
            "gemma2",
            3584,
            14336,
            42,
            (16, 8, 256),
            256000,
            8192,
            sliding_window=4096,
            hidden_act="gelu_pytorch_tanh",
            attn_logit_softcapping=50.0,
            final_logit_softcapping=30.0,
        ),
    ),
    "gemma-3-270m": (0.27, config("gemma3_text", 640, 2048, 18, (4, 1, 256), 262144, 32768, sliding_window=512)),
    "gemma-3-27b": (
        27,
        wrapped(
            "gemma3",
            "Gemma3",
            config(
                "gemma3_text",
                5376,
                21504,
                62,
                (32, 16, 128),
                262208,
                131072,
                sliding_window=1024,
                query_pre_attn_scalar=168,
                rope_scaling={"rope_type": "linear", "factor": 8.0},
            ),
        ),
    ),
    "gpt-oss-20b, in bf16": (
        21,
        config(
            "gpt_oss",
            2880,
            2880,
            24,
            (64, 8, 64),
            201088,
            131072,
            **yarn(32.0, 4096, truncate=False),
            rope_theta=150000,
            num_local_experts=32,
            num_experts_per_tok=4,
            sliding_window=128,
            swiglu_limit=7.0,
            layer_types=(SLIDING + FULL) * 12,
        ),
    ),
    "Qwen3-Next-80B": (
        80,
        config(
            "qwen3_next",
            2048,
            5120,
            48,
            (16, 2, 256),
            151936,
            262144,
            **delta_rule(32),
            **experts(512, 10, 512),
            partial_rotary_factor=0.25,
            rope_theta=1e7,
            rope_scaling=None,
            use_sliding_window=False,
        ),
    ),
    "Qwen3.5-0.8B": (
        0.75,
        wrapped(
            "qwen3_5",
            "Qwen3_5",
            config("qwen3_5_text", 1024, 3584, 24, (8, 2, 256), 248320, 262144, **delta_rule(16), **QWEN_3_5, **TIED),
        ),
    ),
    "Qwen3.5-122B": (
        122,
        wrapped(
            "qwen3_5_moe",
            "Qwen3_5Moe",
            config(
                "qwen3_5_moe_text",
                3072,
                1024,
                48,
                (32, 2, 256),
                248320,
                262144,
                **delta_rule(64),
                **experts(256, 8, 1024),
                **QWEN_3_5,
            ),
        ),
    ),
}
