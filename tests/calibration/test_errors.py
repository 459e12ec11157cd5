"""Where the errors of a record and a hot copy fall: not on rare tokens such as sinks, nor all towards the mean."""

import tempfile
from contextlib import contextmanager

import pytest
import torch

from aquaserve.calibration.capture import Capture
from aquaserve.calibration.fit import fit_fisher, head_statistics
from aquaserve.calibration.fit_hot import fit_hot
from aquaserve.calibration.headroom import headroom
from aquaserve.config.paging import SINKS
from aquaserve.kernels.layout import Heads
from aquaserve.kernels.reference import quantize

TOKENS, WIDTH, LAYERS = 4096, 128, 3
RARE, FEW = slice(100, None, 512), slice(100, None, 128)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextmanager
def captured(layers, fisher, importance):
    """`layers` are [LAYERS, 2, TOKENS, WIDTH]."""
    with tempfile.TemporaryFile() as file:
        heads = Heads(2, 2, 64, 1, torch.float32)
        found = Capture(file, heads, [LAYERS], torch.zeros(1, SINKS + TOKENS), torch.device("cpu"))
        for layer, both in enumerate(layers):
            found.write(layer, 0, *torch.nn.functional.pad(both, (0, 0, SINKS, 0)).to(found.dtype))
        found.fisher[:], found.importance[:] = fisher, importance
        yield found


def errors(layers, fisher, importance):
    """With which each number comes back from a record."""
    with captured(layers, fisher, importance) as found:
        codes = fit_fisher(found, 2)
    state, wrong = torch.zeros(TOKENS, 2 * WIDTH), torch.empty_like(layers)
    for layer, code in enumerate(codes):
        for half, (part, place) in enumerate(zip((code.keys, code.values), state.chunk(2, 1), strict=True)):
            x, guess = layers[layer, half] - part.mean, quantize.predict(state, part)
            place.copy_(guess + quantize.dequantize(*quantize.quantize(x - guess, part), part))
            wrong[layer, half] = place - x
    return wrong


def test_normal_components_keep_their_grids():
    gains = headroom(torch.randn(TOKENS, WIDTH), torch.arange(WIDTH) % 8 + 1)
    assert (gains == 1).float().mean() > 0.9
    assert gains.min() > 0.75


def test_a_token_far_out_along_a_dear_component_is_not_clipped():
    layers, fisher = torch.randn(LAYERS, 2, TOKENS, WIDTH), torch.eye(WIDTH)
    layers[0, 0, RARE, 0], fisher[0, 0] = 12, 1000
    assert errors(layers, fisher, 1)[0, 0, RARE, 0].abs().max() < 1.2  # clipped, it comes back half as far out


def test_the_few_tokens_that_matter_most_come_back_best_and_the_rest_pay_little():
    layers, importance = torch.randn(LAYERS, 2, TOKENS, WIDTH), torch.ones(TOKENS)
    layers[:, :, FEW], importance[FEW] = torch.randn(LAYERS, 2, 1, WIDTH), 1000
    even, weighted = (errors(layers, torch.eye(WIDTH), given)[1:].square() for given in (1, importance))
    assert weighted[:, :, FEW].mean() < even[:, :, FEW].mean() / 4
    assert weighted.mean() < 1.15 * even.mean()


def test_coded_components_come_back_unshrunk():
    layers = torch.randn(LAYERS, 2, TOKENS, WIDTH)
    wrong = errors(layers, torch.eye(WIDTH), 1)
    assert (wrong * layers).mean().abs() < 0.02  # a 2-bit grid alone gives −0.12


@pytest.mark.parametrize(("matters", "widest"), [(1, 2), (1000, 1)])
def test_hot_bits_go_to_the_layer_whose_important_tokens_lie_furthest_out(matters, widest):
    layers, importance = torch.randn(LAYERS, 2, TOKENS, WIDTH), torch.ones(TOKENS)
    layers[1, 0, RARE] *= 8
    layers[2, 0] *= 1.5
    importance[RARE] = matters
    with captured(layers, torch.eye(WIDTH), importance) as found:
        statistics = [head_statistics(found, layer) for layer in range(LAYERS)]
        hot = fit_hot(fit_fisher(found, 2), statistics, [[0.5**pair for pair in range(32)]] * LAYERS, 5.25)
    bits = [int(code.keys.widths.sum()) for code in hot]
    assert bits[widest] > max(bits[:widest] + bits[widest + 1 :])
