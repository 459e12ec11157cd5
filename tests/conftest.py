import pytest
import torch
import transformers

from aquaserve.models.hub import locate

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


@pytest.fixture(scope="session")
def smollm():
    return locate(SMOLLM)


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    """Saves a tiny random transformers model, and returns its folder and the model in fp32."""

    def make(family="llama", dtype=torch.float32, shard="1GB", seed=0, **fields):
        config = transformers.AutoConfig.for_model(family, **{**TINY, **fields})
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        rng = torch.Generator().manual_seed(seed)
        for name, weight in model.named_parameters():  # large enough that every one of them moves the logits
            noise = torch.randn(weight.shape, generator=rng)
            scaled = noise / weight.shape[-1] ** 0.5 if weight.dim() > 1 else 0.3 * noise + ("norm" in name)
            weight.copy_(scaled.to(dtype))
        folder = tmp_path_factory.mktemp(family)
        model.to(dtype).save_pretrained(folder, max_shard_size=shard)
        return folder, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    return make
