import pytest
import tokenizers
import torch
import transformers

from aquaserve.calibration.calibrate import calibrate_on
from aquaserve.config.settings import CalibrationConfig, ModelConfig
from aquaserve.models.loading.hub import locate
from tests.tokenizer import tiny_tokenizers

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
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 96}
VISION = {"gemma3": _TOWER, "mistral3": _TOWER | {"head_dim": 16}, "qwen3_5": _QWEN_TOWER, "qwen3_5_moe": _QWEN_TOWER}


@pytest.fixture(scope="session")
def smollm():
    return locate(SMOLLM)


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    """Saves a tiny random transformers model, and returns its folder and the model in fp32."""

    def make(family="llama", dtype=torch.float32, shard="1GB", seed=0, wrapper=None, **fields):
        config = transformers.AutoConfig.for_model(family, **{**TINY, **fields})
        auto = transformers.AutoModelForCausalLM
        if wrapper:
            outer = {"text_config": config.to_dict(), "vision_config": VISION[wrapper]}
            config = transformers.AutoConfig.for_model(wrapper, tie_word_embeddings=config.tie_word_embeddings, **outer)
            auto = transformers.AutoModelForImageTextToText
        model, rng = auto.from_config(config).eval().requires_grad_(False), torch.Generator().manual_seed(seed)
        offset = family.startswith(("gemma", "qwen3_next", "qwen3_5"))  # their norms add 1
        routing = [(name, bias) for name, bias in model.named_buffers() if "correction_bias" in name]
        for name, weight in (*model.named_parameters(), *routing):  # large enough that each moves the logits
            noise = torch.randn(weight.shape, generator=rng)
            scaled = (
                noise / weight.shape[-1] ** 0.5 if weight.dim() > 1 else 0.3 * noise + ("norm" in name and not offset)
            )
            weight.copy_((scaled - 4 * name.endswith("A_log")).to(dtype))  # so that a state has a long memory
        folder = tmp_path_factory.mktemp(family)
        model.to(dtype).save_pretrained(folder, max_shard_size=shard)
        eager = {"attn_implementation": "eager"} if family == "gemma2" else {}  # the default doesn't cap scores
        return folder, auto.from_pretrained(folder, dtype=torch.float32, **eager).requires_grad_(False)

    return make


@pytest.fixture(scope="session")
def tiny(make_model):
    """A tiny Llama with a byte-level tokenizer: its folder, and transformers' copy of it."""
    folder, model = make_model(num_hidden_layers=3)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: i for i, token in enumerate(["<pad>", "<s>", "</s>", *alphabet])}
    vocab |= {f"<{i}>": i for i in range(len(vocab), TINY["vocab_size"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return folder, model


@pytest.fixture(scope="session")
def calibrate_tiny():
    """Calibrates the model in a folder on random tokens."""

    def calibrate(folder, method="fisher", bits=4.0):
        rows = torch.randint(TINY["vocab_size"], (7, 512), generator=torch.Generator().manual_seed(0))
        return calibrate_on(ModelConfig("tiny", folder=folder), rows.int(), CalibrationConfig(method, bits))

    return calibrate


@pytest.fixture(scope="session")
def tiny_bundle(tiny, calibrate_tiny):
    return calibrate_tiny(tiny[0])


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """All that the server reads of a model."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny_tokenizers.byte_level().save_pretrained(folder)
    return folder


@pytest.fixture(params=tiny_tokenizers.KINDS)
def make_pretrained(request):
    return tiny_tokenizers.KINDS[request.param]
