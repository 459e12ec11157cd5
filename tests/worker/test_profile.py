import pytest
import torch

from aquaserve.config.settings import ModelConfig
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import UserError
from aquaserve.worker.profile import step_bytes


@pytest.fixture(scope="module")
def model(make_model):
    return load_model(ModelConfig(make_model("mixtral")[0], kernels="reference"))


def test_the_profile_runs_the_most_rows_and_draws_and_counts_in_no_experts_load(model, monkeypatch):
    decoder = model.decoder
    products, linear = [], decoder.ops.linear

    def watched(x, matrix, *args, **options):
        products.append((len(x), matrix is decoder.head))
        return linear(x, matrix, *args, **options)

    monkeypatch.setattr(decoder.ops, "linear", watched)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1000 + len(products))
    assert step_bytes(model, 200, 70) == len(products)
    assert {(200, False), (70, True)} <= set(products)
    assert not any(layer.load.any() for layer in decoder.expert_layers())


def test_a_step_that_does_not_fit_names_the_flags_that_shrink_it(model, monkeypatch):
    decoder = model.decoder

    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(decoder.ops, "linear", full)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    with pytest.raises(UserError, match="--max-num-batched-tokens"):
        step_bytes(model, 8, 2)
