"""Fits the record: each layer's predictors and codes. `layout.Code` says how they are used.

AQUA-KV (arXiv 2501.19392) predicts a layer's keys and values from the *reconstructed* ones before them, by ridge
regression, so layers are fitted in order, each on what the ones before it really decode to. Here keys are predicted
from the last layer's values as well as its keys. What is left is coded:

- `paper`: as there. A random Hadamard rotation, then a 2-dimensional Gaussian-optimal grid (HIGGS) of one size
  throughout, but 4 bits a value in a group's first layer.
- `fisher`: ours. With G the Fisher matrix and Σ the residual's covariance, the eigenvectors of G^½ Σ G^½ are
  uncorrelated components, and an eigenvalue is what leaving its component out would cost the model. Components are
  whitened, and each of the budget's bits goes where, in any layer, it saves most: eigenvalue × the fall in the
  error of an unbiased Lloyd-Max grid, from DROPPED_ERROR at no bits. Residuals depend on widths and widths on
  residuals, so this takes a few passes. Tokens count by their importance, in the regression and in Σ, and `headroom`
  keeps the outliers from being clipped.

A grid whose error is ε gives back 1 − ε of its input on average, which would blunt attention to everything cached.
So `fisher` divides `synthesize` by that. The error is then a little larger, but cancels over the tokens attended.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from aquaserve.calibration.capture import Capture
from aquaserve.calibration.grids import grid_table, lloyd_max
from aquaserve.calibration.headroom import headroom
from aquaserve.calibration.progress import stage
from aquaserve.config.paging import PAGE
from aquaserve.kernels.layout import MAX_WIDTH, SCALE_BYTES, Code, LayerCode
from aquaserve.kernels.reference import quantize
from aquaserve.kv_cache.bundle import HeadStatistics

RIDGE = 1e-3
FISHER_DAMPING = 0.01
PASSES = 3
DROPPED_ERROR = 1.6  # what a component with no bits counts for. Like tokens share its error, so theirs don't cancel.
LEAST_HOT_WEIGHT = 0.1  # of a token that nothing attended to, against the average's 1

# (which of the 2L parts, its weighted residuals) → (analyse, synthesize, widths), or None to pass it on uncoded
Coder = Callable[[int, Tensor], tuple[Tensor, Tensor, Tensor] | None]


def _moment(a: Tensor, b: Tensor) -> Tensor:
    return (a.T @ b).double() / len(a)


def damped(moment: Tensor) -> Tensor:
    """Each number is damped by its own size, so that a few huge ones, as in Qwen's keys, don't drown the rest."""
    sizes = moment.diagonal()
    return moment + torch.diag(RIDGE * sizes + 1e-12 * sizes.mean() + 1e-30) if len(moment) else moment


def _half(matrix: Tensor) -> Tensor:
    limit = torch.finfo(torch.float16).max
    return matrix.clamp(-limit, limit).half().contiguous()


def in_fp16(analyse: Tensor, synthesize: Tensor) -> tuple[Tensor, Tensor]:
    """A token's scale absorbs any factor between the two, so they take the one that suits fp16's range."""
    factor = (synthesize.abs().max() / analyse.abs().max()).sqrt() if analyse.numel() else 1
    return _half(analyse * factor), _half(synthesize / factor)


def _relative(importance: Tensor) -> Tensor:
    return importance / importance.mean(-1, keepdim=True).clamp(min=1e-30)


def token_weights(importance: Tensor) -> Tensor:
    """For a record's fit. Along the last dimension, with a mean of 1.

    Some models make attention sinks of a few tokens in mid-text, and an error in one is felt by every later query.
    A predictor needs many tokens, and weights in proportion to importance would leave few that count.
    """
    weights = 1 + _relative(importance).sqrt()
    return weights / weights.mean(-1, keepdim=True)


def _chain(
    found: Capture,
    coder: Coder,
    grids: Tensor,
    advance: Callable[[], object],
    weights: Tensor | None = None,
    *,
    predict: bool = True,
) -> list[LayerCode]:
    """Fits each layer's predictors and codes on the decoded layer before it. `weights` are [layers, 2, tokens]."""
    width, grids = found.heads.width, grids.to(found.device)
    state = torch.zeros(found.tokens, 2 * width, device=found.device)
    parts: list[Code] = []
    offset = 0
    for layer in range(found.layers):
        for half, x in enumerate(found.read(layer)):
            mean, inputs = x.mean(0), state[:, : min(2 * found.depths[layer] + half, 2) * width]
            x = x - mean
            weight = x.new_ones(1, 1) if weights is None else weights[layer, half, :, None]
            weighted = inputs * weight
            predictor = _half(torch.linalg.solve(damped(_moment(weighted, inputs)), _moment(weighted, x)) * predict)
            guess = inputs @ predictor.float()
            if coding := coder(2 * layer + half, (x - guess) * weight.sqrt()):
                analyse, synthesize, widths = coding
                code = Code(mean, predictor, *in_fp16(analyse, synthesize), widths, grids, offset)
                x = guess + quantize.dequantize(*quantize.quantize(x - guess, code), code)
                parts.append(code.to(torch.device("cpu")))
                offset += code.nbytes
            state[:, half * width : (half + 1) * width] = x
        advance()
    return [LayerCode(layer, *parts[2 * layer : 2 * layer + 2]) for layer in range(len(parts) // 2)]


def components(covariance: Tensor, fisher: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Finds a residual's components. Returns their costs, dearest first, the whitening map to them, and its inverse."""
    size = covariance.diagonal().sqrt()  # work in these units, so that damping treats every number alike
    fisher = fisher * size * size[:, None]
    values, vectors = torch.linalg.eigh(fisher)
    root = (values.clamp(min=0) + FISHER_DAMPING * values.mean() + 1e-100).sqrt()
    forth, back = vectors * root / size[:, None], vectors.T / root[:, None] * size
    costs, basis = torch.linalg.eigh(forth.T @ covariance @ forth)
    forth = forth * (size.square() > 2e-12 * size.square().mean())[:, None]  # a head's padding would overflow fp16
    costs, basis = costs.flip(0).clamp(min=1e-12 * float(costs[-1])), basis.flip(1)
    return costs, forth @ basis / costs.sqrt(), costs.sqrt()[:, None] * basis.T @ back


def _errors(device: torch.device) -> Tensor:
    """The squared error of the best grid for a unit normal variable, for each width from 0."""
    return torch.tensor([1.0] + [lloyd_max(width)[1] for width in range(1, MAX_WIDTH + 1)], device=device)


def allocate(costs: Tensor, bits: int) -> Tensor:
    """The widths, of `bits` in all, with the least total cost. Each further bit saves less, so greed is optimal."""
    errors = _errors(costs.device)
    errors = torch.where(errors < 1, errors / (1 - errors), DROPPED_ERROR)  # once they come back unbiased
    savings = (costs[..., None] * -errors.diff()).flatten()
    bought = torch.zeros_like(savings, dtype=torch.int32)
    bought[savings.argsort(descending=True, stable=True)[:bits]] = 1
    return bought.view(*costs.shape, MAX_WIDTH).sum(-1, dtype=torch.int32)


def token_bits(bits: float, parts: int, width: int) -> int:
    """The bits for one token's codes in all parts: what `bits` a value leave after scales and a block's padding."""
    record_bytes = int(bits * PAGE * parts * width / 8) // 256 * 256
    return max(record_bytes - parts * SCALE_BYTES, 0) * 8 // PAGE


def fit_fisher(found: Capture, bits: float) -> list[LayerCode]:
    """Fits codes that spend bits where the model notices errors. `bits` a value include scales and padding."""
    parts, width = 2 * found.layers, found.heads.width
    budget = token_bits(bits, parts, width)
    costs = torch.zeros(parts, width, dtype=torch.float64, device=found.device)
    widths: Tensor | None = None

    def coder(part: int, residual: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        fisher = found.fisher.flatten(0, 1)[part].double()
        costs[part], analyse, synthesize = components(damped(_moment(residual, residual)), fisher)
        if widths is None:
            return None
        kept = int(widths[part].count_nonzero())
        analyse, synthesize, used = analyse[:, :kept], synthesize[:kept], widths[part, :kept]
        gains = headroom(residual @ analyse.float(), used)
        return analyse * gains, synthesize / (gains * (1 - _errors(used.device)[used]))[:, None], used

    grids = grid_table(1, set(range(1, MAX_WIDTH + 1)))
    weights = token_weights(found.importance.flatten(2))
    with stage("fit", PASSES * found.layers) as advance:
        for _ in range(PASSES):
            codes = _chain(found, coder, grids, advance, weights)
            widths = allocate(costs, budget)
    return codes


def random_rotation(size: int, rng: torch.Generator) -> Tensor:
    """Random signs, then a Hadamard matrix. The odd factor of `size` gets a random orthogonal one."""
    odd = size // (size & -size)
    matrix = torch.linalg.qr(torch.randn(odd, odd, generator=rng)).Q.contiguous()
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), matrix)
    return matrix * (2 * torch.randint(2, (size, 1), generator=rng) - 1)


def fit_paper(found: Capture, bits: float, *, predict: bool = True) -> list[LayerCode]:
    """Fits the paper's codes, at the nearest of 2, 3 and 4 bits before scales. Without `predict`, plain HIGGS."""
    width, rng, usual = found.heads.width, torch.Generator().manual_seed(0), 2 * min(max(round(bits), 2), 4)

    def coder(part: int, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rotation = random_rotation(width, rng).to(found.device)
        widths = torch.full(
            (width // 2,), usual if found.depths[part // 2] else MAX_WIDTH, dtype=torch.int32, device=found.device
        )
        return rotation, rotation.T, widths

    with stage("fit", found.layers) as advance:
        return _chain(found, coder, grid_table(2, {usual, MAX_WIDTH}), advance, predict=predict)


def head_statistics(found: Capture, layer: int) -> tuple[HeadStatistics, HeadStatistics]:
    """A hot copy's error grows with a token's own size, so the size that costs is that of the important tokens."""

    def heads(matrix: Tensor) -> Tensor:
        kv, size = found.heads.kv, found.heads.size
        return matrix.view(kv, size, kv, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1).contiguous().cpu()

    def covariance(x: Tensor, importance: Tensor) -> Tensor:
        x, weights = x - x.mean(0), LEAST_HOT_WEIGHT + _relative(importance.flatten())
        return (x.T * weights) @ x / weights.sum()

    keys, values = (
        HeadStatistics(heads(covariance(x, importance)), heads(fisher))
        for x, importance, fisher in zip(found.read(layer), found.importance[layer], found.fisher[layer], strict=True)
    )
    return keys, values
