import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.models.decoder import Decoder
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.moe import AoEConfig, AoEForCausalLM
from aquaserve.system.errors import UserError

CPU = torch.device("cpu")
VOCAB, EXPERTS, ACTIVE = 53, 5, 2


def tiny(**fields):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": ACTIVE, "d_low": 7, "d_wide": 19}
    fields = {"vocab_size": VOCAB, "num_hidden_layers": 2, "initializer_range": 0.15, **sizes, **experts, **fields}
    return AoEForCausalLM(AoEConfig(**fields)).eval()


def tokens(rows=2, length=9):
    return torch.randint(1, VOCAB, (rows, length), generator=torch.Generator().manual_seed(1))


def served_logits(folder, ids):
    spec = read_spec(folder)
    decoder = Decoder(spec, Checkpoint(folder), ReferenceBackend(CPU))
    stream = decoder.forward(ids.flatten(), CachelessAttention(spec, torch.arange(ids.shape[1])))
    return decoder.logits(stream).unflatten(0, ids.shape)


def paper_layer(x, experts, renormalize):
    """One token through the paper's formula: the output, every expert's norm, and the experts chosen."""
    cached = [x @ w_down.T for w_down in experts.w_down]
    norms = torch.stack([c.square().sum().sqrt() for c in cached])
    chosen = sorted(range(EXPERTS), key=lambda i: -norms[i])[:ACTIVE]
    among = chosen if renormalize else list(range(EXPERTS))
    y = 0
    for i in chosen:
        expert = (F.silu(cached[i] @ experts.w_up[i].T) * (x @ experts.w_p[i].T)) @ experts.w_o[i].T
        y = y + norms[i].exp() / norms[among].exp().sum() * expert
    return y, norms, chosen


def paper_model(model, ids):
    """Logits, balance loss and choices of a one-layer model whose attention adds nothing."""
    rows, f, p, choices = [], torch.zeros(EXPERTS), 0, []
    for x in model.model.embed_tokens.weight[ids.flatten()]:
        normed = x / (x.square().mean() + 1e-6).sqrt()
        y, norms, chosen = paper_layer(normed, model.model.layers[0].mlp, model.config.norm_topk_prob)
        rows.append(model.lm_head(model.model.norm(x + y)))
        f[chosen] += 1 / ids.numel()
        p = p + norms.softmax(0) / ids.numel()
        choices.append(chosen)
    return torch.stack(rows).unflatten(0, ids.shape), EXPERTS * (f * p).sum(), choices


def without_attention(**fields):
    model = tiny(num_hidden_layers=1, **fields)
    model.model.layers[0].self_attn.o_proj.weight.data.zero_()
    return model


@pytest.mark.parametrize("renormalize", [True, False])
def test_training_and_serving_both_compute_the_papers_formula(renormalize, tmp_path):
    model, ids = without_attention(norm_topk_prob=renormalize), tokens()
    expected, _, _ = paper_model(model, ids)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(model(ids).logits, expected)
    torch.testing.assert_close(served_logits(tmp_path, ids), expected)


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_training_loss_and_its_gradients_are_the_papers(renormalize):
    model, ids = without_attention(norm_topk_prob=renormalize, balance_loss_coef=0.3).train(), tokens()
    logits, balance, _ = paper_model(model, ids)
    expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()) + 0.3 * balance
    out = model(ids, labels=ids)
    torch.testing.assert_close((out.loss, out.aux_loss), (expected, balance))
    weights = list(model.model.layers[0].mlp.parameters())
    torch.testing.assert_close(torch.autograd.grad(out.loss, weights), torch.autograd.grad(expected, weights))


def test_experts_that_no_token_chose_are_never_computed(tmp_path):
    model, ids = without_attention(), tokens(1, 2)
    expected, _, choices = paper_model(model, ids)
    idle = sorted(set(range(EXPERTS)).difference(*choices))
    experts = model.model.layers[0].mlp
    for weight in (experts.w_up, experts.w_p, experts.w_o):
        weight.data[idle] = torch.nan
    model.save_pretrained(tmp_path)
    assert experts.w_o.isnan().any()
    torch.testing.assert_close(model(ids).logits, expected)
    torch.testing.assert_close(served_logits(tmp_path, ids), expected)


def test_in_evaluation_the_loss_is_the_cross_entropy_alone():
    model, ids = tiny(), tokens()
    out = model(ids, labels=ids)
    torch.testing.assert_close(out.loss, F.cross_entropy(out.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()))


def test_accumulating_gradients_does_not_multiply_the_balance_loss():
    model, ids = tiny(balance_loss_coef=1.0).train(), tokens()
    part = model(ids, labels=ids, num_items_in_batch=4 * ids[:, 1:].numel()).loss
    torch.testing.assert_close(4 * part, model(ids, labels=ids).loss)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tie_word_embeddings": True, "qk_norm": "head", "mlp_only_layers": [0], "intermediate_size": 24},
        {"qk_norm": "layer", "attention_bias": True, "attention_multiplier": 0.3, "embedding_multiplier": 3.0},
        {"residual_multiplier": 0.4, "logits_scaling": 2.0, "rms_norm_eps": 0.1},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}},
    ],
)
def test_a_saved_model_gives_the_same_logits_through_the_auto_classes_and_when_served(fields, tmp_path):
    model, ids = tiny(**fields), tokens()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # norms and biases start as ones and zeros
    model.save_pretrained(tmp_path)
    assert isinstance(AutoConfig.from_pretrained(tmp_path), AoEConfig)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)
    torch.testing.assert_close(served_logits(tmp_path, ids), model(ids).logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_neither_the_logits_nor_the_balance_loss(side):
    model, ids = tiny(), tokens(1)
    pad = (3, 0) if side == "left" else (0, 3)
    mask = F.pad(torch.ones_like(ids), pad)
    plain, padded = model(ids, labels=ids), model(F.pad(ids, pad), mask, labels=F.pad(ids, pad, value=-100))
    torch.testing.assert_close(padded.logits[mask.bool()], plain.logits[0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(padded.aux_loss, plain.aux_loss)


def test_texts_packed_into_one_row_do_not_see_each_other():
    model, ids = tiny(), tokens()
    packed = model(ids.view(1, -1), position_ids=torch.arange(ids.shape[1]).repeat(2)[None]).logits
    torch.testing.assert_close(packed.view(*ids.shape, -1), model(ids).logits)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}])
def test_generating_a_padded_batch_follows_each_prompts_likeliest_tokens(options):
    model, ids = tiny(), tokens()
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    out = model.generate(ids * mask, attention_mask=mask, max_new_tokens=6, pad_token_id=0, **options)
    for row in (out[0], out[1, 4:]):
        assert row[-6:].tolist() == model(row[None]).logits[0, -7:-1].argmax(1).tolist()


def test_generating_runs_only_the_new_token_through_the_layers():
    model, seen = tiny(), []
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    model.generate(tokens(1), max_new_tokens=3)
    assert seen == [9, 1, 1]


def test_beam_search_finds_the_same_text_with_a_cache_as_without():
    model, options = tiny(), {"num_beams": 3, "max_new_tokens": 5}
    assert torch.equal(model.generate(tokens(), **options), model.generate(tokens(), use_cache=False, **options))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # its new name is not in transformers 5.0
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_keeps_less_and_gives_the_same_gradients(reentrant):
    def step(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            loss = model(tokens(), labels=tokens()).loss
        loss.backward()
        return sum(kept), [weight.grad for weight in model.parameters()]

    plain, checkpointed = tiny(balance_loss_coef=1.0).train(), tiny(balance_loss_coef=1.0).train()
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    (all_kept, expected), (kept, gradients) = step(plain), step(checkpointed)
    assert kept < all_kept / 4
    torch.testing.assert_close(gradients, expected)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")  # autocast leaves the norms' weights in fp32
@pytest.mark.parametrize("autocast", [True, False])
def test_a_model_trains_in_bfloat16(autocast):
    model, ids = tiny(qk_norm="head").train(), tokens()
    expected = model(ids, labels=ids).loss.item()
    with torch.autocast("cpu", enabled=autocast):
        loss = (model if autocast else model.bfloat16())(ids, labels=ids).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.02)
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_a_new_models_gates_and_norms_start_at_the_scale_of_its_inputs():
    experts, x = tiny(initializer_range=0.02, d_low=16, d_wide=64).model.layers[0].mlp, torch.randn(256, 48)
    low = x @ experts.w_down.mT
    assert [low.std().item(), (low @ experts.w_up.mT).std().item()] == pytest.approx([1, 1], rel=0.1)


def test_a_larger_vocabulary_leaves_the_old_tokens_logits_alone():
    model, ids = tiny(), tokens()
    before = model(ids).logits
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    after = model(ids, labels=ids).logits
    assert after.shape[-1] == model.config.vocab_size == VOCAB + 3
    torch.testing.assert_close(after[..., :VOCAB], before)


def test_a_text_longer_than_the_sliding_window_is_refused():
    with pytest.raises(ValueError, match="sliding window of 8"):
        tiny(sliding_window=8)(tokens())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"d_low": 0}, "d_low is 0"),
        ({"num_experts_per_tok": 6}, "from 1 to 5"),
        ({"mlp_only_layers": [0]}, "intermediate_size"),
        ({"mlp_only_layers": [0, 1], "intermediate_size": 8}, "every layer"),
        ({"head_dim": 32}, "head size of 32"),
        ({"rest_scale": 0}, "rest_scale is 0"),
        ({"parent_type": "gpt_oss"}, "parent_type is 'gpt_oss'"),
    ],
)
def test_a_config_that_could_not_be_served_is_refused_before_training(fields, cause):
    with pytest.raises(UserError, match=cause):
        tiny(**fields)
