import pytest
import torch
from safetensors.torch import load_file, save_file

from aquaserve.calibration import capture as module
from aquaserve.config.paging import PAGE, SINKS
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.loading.configs import read_spec
from aquaserve.system.errors import UserError


def test_keys_and_values_are_transformers_own_before_rope(tiny, monkeypatch):
    monkeypatch.setattr(module, "fastest_dtype", lambda _: torch.float32)
    folder, model = tiny
    rows = torch.randint(301, (2, 2 * PAGE), generator=torch.Generator().manual_seed(0))
    layer, x = model.model.layers[2], model(rows, output_hidden_states=True).hidden_states[2]
    with module.capture(folder, rows.int()) as found:
        for got, projection in zip(found.read(2), (layer.self_attn.k_proj, layer.self_attn.v_proj), strict=True):
            want = projection(layer.input_layernorm(x))[:, SINKS:].flatten(0, 1)
            assert torch.allclose(got.cpu(), want, atol=1e-4)
        diagonals = found.fisher.diagonal(dim1=2, dim2=3)
        assert (diagonals > 0).all()
        assert torch.allclose(found.importance.mean((2, 3)), diagonals.sum(2), rtol=1e-3, atol=0)
        assert not found.importance[..., -PAGE:].any()  # the last page is never read from the cache
        assert found.importance[:, :, :, :-PAGE].all()


def test_taps_change_nothing_and_only_the_keys_that_a_query_reads_sealed_have_a_gradient(tiny):
    spec, length = read_spec(tiny[0]), 2 * PAGE + 100
    q, k, v = torch.randn(length, 512, generator=torch.Generator().manual_seed(0)).split([256, 128, 128], 1)
    tapped = module._TappedAttention(spec, torch.arange(length))
    out = tapped.attention(0, q, k, v)
    assert torch.allclose(out, CachelessAttention(spec, torch.arange(length)).attention(0, q, k, v), atol=1e-5)
    for position, sealed in ((127, 0), (128, 64), (191, 64), (192, 128), (256, 192), (length - 1, 256)):
        (gradient,) = torch.autograd.grad(out[position].sum(), tapped.taps[1], retain_graph=True)
        assert gradient.any(1).tolist() == [True] * sealed + [False] * (length - sealed)


def test_errors_in_a_page_that_nothing_reads_back_have_no_cost(tiny):
    with module.capture(tiny[0], torch.ones(1, PAGE, dtype=torch.int32)) as found:
        assert not found.fisher.any()


def test_too_little_temporary_space_is_found_before_any_work(tiny):
    with pytest.raises(UserError, match="TMPDIR"):
        module.check_room(read_spec(tiny[0]), 2**50)


def test_keys_are_captured_with_the_rounding_that_the_encoder_will_see(make_model, calibrate_tiny):
    """Some of OLMo 2's key channels are next to nothing, and RoPE pairs them with ordinary ones."""
    folder, _ = make_model("olmo2", torch.bfloat16, num_hidden_layers=3)
    tensors = load_file(folder / "model.safetensors")
    for layer in range(3):
        tensors[f"model.layers.{layer}.self_attn.k_norm.weight"][:24] *= 1e-4
    save_file(tensors, folder / "model.safetensors")
    assert calibrate_tiny(folder).losses["record"].kl < 0.02
