"""A model whose middle layer has other heads and another RoPE, and so a group of its own in the cache."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import EngineConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.check.cache import random_codes
from aquaserve.kernels.check.hot import random_hot_code
from aquaserve.kernels.choose import choose_backend
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.models.decoder import Decoder
from aquaserve.models.families.registry import make_spec
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.loading.model import Model
from aquaserve.worker.request import Request, SamplingParams

IDS = torch.randint(3, 301, (3 * PAGE + 9,), generator=torch.Generator().manual_seed(0))
SCORE = SamplingParams(0, hidden_states=True)


@pytest.fixture(scope="module")
def mixed(tiny):
    """transformers' model, and our spec of it."""
    theirs, other = copy.deepcopy(tiny[1]), copy.deepcopy(tiny[1].config)
    other.num_key_value_heads, other.head_dim, other.rope_parameters["rope_theta"] = 4, 128, 500.0
    torch.manual_seed(0)
    theirs.model.layers[1].self_attn = attention = LlamaAttention(other, 1).requires_grad_(False)
    for weight in attention.parameters():
        weight.normal_(std=weight.shape[1] ** -0.5)
    rope = LlamaRotaryEmbedding(other)

    def own_rope(module, args, named):
        return args, named | {"position_embeddings": rope(named["hidden_states"], named["position_ids"])}

    attention.register_forward_pre_hook(own_rope, with_kwargs=True)
    usual = make_spec(theirs.config)
    return theirs, replace(usual, layers=(usual.layers[0], make_spec(other).layers[0], usual.layers[0]))


def load(mixed, kernels="auto"):
    return Model(Decoder(mixed[1], mixed[0].state_dict(), choose_backend(kernels)), frozenset())


@pytest.fixture(scope="module")
def bundle(mixed):
    """Codes that nothing fitted, of 8 bits. Each group has a chain of its own."""
    codes, hot, rng = {}, {}, torch.Generator().manual_seed(0)
    for attention, layers, _ in mixed[1].cache_groups:
        for layer, code in zip(layers, random_codes(len(layers), attention.heads.width, 1, rng), strict=True):
            turn = torch.linalg.qr(torch.randn(2 * [attention.heads.width], generator=rng)).Q.half().contiguous()
            fine = {"analyse": turn, "synthesize": turn.T.contiguous(), "widths": torch.full([len(turn)], 8).int()}
            keys, values = (replace(half, **fine) for half in (code.keys, code.values))
            codes[layer] = replace(code, keys=keys, values=values)
            hot[layer] = random_hot_code(attention.heads, layer, (8, 8), rng)
    return Bundle(
        "", "", "", 8, *(tuple(found[layer] for layer in mixed[1].cached_layers) for found in (codes, hot)), ()
    )


def error(engine, output, theirs):
    got = engine.decoder.logits(torch.cat(output.hidden_states)).cpu()
    want = theirs(IDS[None]).logits[0, -len(got) :]
    return float((got - want).norm() / want.norm())


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_an_exact_cache_gives_transformers_logits_through_chunks_and_a_prefix_hit(mixed, kernels):
    assert [group.layers for group in mixed[1].cache_groups] == [(0, 2), (1,)]
    engine = Engine(load(mixed, kernels), EngineConfig(kv_cache_memory_bytes=2**24, max_num_batched_tokens=100))
    for cached in (0, 3 * PAGE):
        (output,) = engine.run([Request(0, tuple(IDS.tolist()), SCORE)])
        assert (output.cached_tokens, error(engine, output, mixed[0]) < 2e-5) == (cached, True)


def test_preempted_requests_generate_what_transformers_does(mixed):
    engine = Engine(load(mixed), EngineConfig(kv_cache_memory_bytes=4 * PAGE * 2 * (2 * 128 + 512) * 4))
    texts = [IDS[:length].tolist() for length in (100, 120)]
    for output in engine.run([Request(id, tuple(text), SamplingParams(170, 0)) for id, text in enumerate(texts)]):
        texts[output.id].append(output.token)
    assert engine.stats().preemptions > 0
    for text in texts:
        assert text[-170:] == mixed[0](torch.tensor([text])).logits[0, -171:-1].argmax(1).tolist()


def test_attention_with_no_cache_follows_each_layers_spec(mixed):
    decoder = load(mixed, "reference").decoder
    ids, attention = (
        IDS.to(decoder.ops.device),
        CachelessAttention(mixed[1], torch.arange(len(IDS)).to(decoder.ops.device)),
    )
    assert torch.allclose(
        decoder.logits(decoder.forward(ids, attention)).cpu(), mixed[0](IDS[None]).logits[0], atol=1e-3
    )


@pytest.mark.parametrize("mode", ["direct", "aqua", "adaptive"])
def test_compressed_pages_of_both_groups_are_read_and_records_come_back_from_disk(mixed, bundle, tmp_path, mode):
    config = EngineConfig(kv_cache=mode, kv_cache_memory_bytes=2**25, kv_cache_dir=tmp_path, max_num_batched_tokens=200)
    for cached in (0, 0 if mode == "direct" else 3 * PAGE):
        engine = Engine(load(mixed), config, bundle)
        engine.runner.cache.arena.fill_(255)
        (output,) = engine.run([Request(0, tuple(IDS.tolist()), SCORE)])
        assert output.cached_tokens == cached
        assert 1e-4 < error(engine, output, mixed[0]) < 0.05
        if engine.runner.tiers:
            engine.runner.tiers.flush()
    assert engine.stats().rebuilds == (6 if mode == "adaptive" else 0)
