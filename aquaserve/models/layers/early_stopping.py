"""Chooses self-selecting experts without computing most of their norms, and chooses the same ones.

Rotating an expert's activation leaves its norm alone. So a token's projection on a few leading singular vectors of
W_down bounds the norm from below, and the largest singular value of the rest bounds it from above. An expert whose
upper bound is under K lower bounds stops. Only the others read W_down, which stays as the checkpoint has it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Dispatch, ExpertInput, Matrix, NormBounds, Product, Selector, TopKOutput
from aquaserve.kernels.reference.experts import prune

RANKS = (1, 2, 4, 8, 16)  # how many leading vectors are tried
WORTHWHILE = 0.7  # of the plain product's work. Past that, its one large matmul is the faster.
TRIAL_TOKENS = 256
SUM_ERROR = 2.0**-20  # of a dot product in fp32, as a share of its operands' lengths
ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 26}  # of W_down that are held in fp32 at a time


@dataclass(frozen=True)
class EarlyStopping:
    """All the experts' W_down, and what tells which of them a token needs."""

    probe: Matrix  # [E·r, d]: each expert's leading right singular vectors, times their singular values
    bounds: NormBounds
    w_down: Matrix  # [E, d_low, d]
    survivals: Tensor  # int64 [E + 1]: how many tokens have read each expert's W_down, and then how many pairs stopped

    def activations(self, ops: Backend, x: Tensor, selector: Selector) -> tuple[Tensor, Tensor]:
        """Returns x W_down, [T, E·d_low], with the runs of stopped experts undefined, and `Survivors.stopped`."""
        survivors = ops.prune(ops.linear(x, self.probe), x, self.bounds, selector)
        pairs, starts = ops.dispatch(TopKOutput(*survivors), self.survivals)
        return ops.grouped_linear(x, self.w_down, Dispatch(pairs, starts[:-1]), ExpertInput.TOKEN), survivors.stopped

    def choose(self, ops: Backend, x: Tensor, selector: Selector) -> tuple[Tensor, TopKOutput]:
        """Returns those activations, and the choice."""
        low, stopped = self.activations(ops, x, selector)
        return low, ops.select(low, selector, None, stopped)

    def stopped_share(self) -> float:
        """Of the pairs of a token and an expert so far, the share that was spared W_down."""
        return float(self.survivals[-1] / self.survivals.sum())

    def products(self) -> list[Product]:
        return [Product(self.probe), Product(self.w_down, source=ExpertInput.TOKEN, active=len(self.bounds.rest))]


class _Probe(NamedTuple):
    """Leading singular vectors, times their values, and the bounds that go with them."""

    rows: Tensor  # [E, r, d], in the weights' dtype
    bounds: NormBounds


class _Experts:
    """Each expert's W_down as its norm sees it, a few at a time, and its leading singular vectors."""

    def __init__(self, ops: Backend, w_down: Tensor, selector: Selector) -> None:
        self.w_down, self.selector, self.device = w_down, selector, ops.device
        self.rounding = max(torch.finfo(ops.activation_dtype(w_down.dtype)).eps, SUM_ERROR)
        rng, (_, low, d) = torch.Generator().manual_seed(0), w_down.shape
        self.tokens = torch.randn(TRIAL_TOKENS, d, generator=rng).to(ops.device)
        self.ranks = [rank for rank in RANKS if rank < min(low, d)]
        self.start = self.tokens[: min(RANKS[-1] + 4, low, d)].T
        self.left, self.values, self.rows = map(torch.cat, zip(*map(self._leading, self._parts()), strict=True))

    def _parts(self) -> list[slice]:
        step = max(ELEMENTS[self.device.type] // self.w_down[0].numel(), 1)
        return [slice(first, first + step) for first in range(0, len(self.w_down), step)]

    def _scaled(self, part: slice) -> Tensor:
        matrices = self.w_down[part].to(self.device, torch.float32, copy=True)
        matrices[:, 1:] *= self.selector.rest_scale
        return matrices

    def _leading(self, part: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Subspace iteration. The bounds hold however far it has converged, since they measure what it leaves."""
        matrices = self._scaled(part)
        basis = torch.linalg.qr(matrices @ self.start).Q
        basis = torch.linalg.qr(matrices @ torch.linalg.qr((basis.mT @ matrices).mT).Q).Q
        rows = (basis.mT @ matrices).double()
        squares, turn = (found.flip(-1) for found in torch.linalg.eigh(rows @ rows.mT))
        return basis @ turn.float(), squares.clamp(min=0).sqrt().float(), (turn.mT @ rows).float()

    def probe(self, rank: int, rest: Tensor) -> _Probe:
        rows = self.rows[:, :rank].to(self.w_down.dtype)
        error = torch.linalg.matrix_norm(rows - self.rows[:, :rank]) + SUM_ERROR * self.values[:, 0]
        tolerance = max(torch.finfo(rows.dtype).eps / 8, 1e-4)
        return _Probe(rows, NormBounds(rest.contiguous(), error, self.rounding, tolerance))

    def rest(self, rank: int, *, tight: bool) -> Tensor:
        """The largest singular value of what `rank` vectors leave, or a bound on it that is far quicker to find."""
        found = []
        for part in self._parts():
            left = self._scaled(part).baddbmm_(self.left[part, :, :rank], self.rows[part, :rank], alpha=-1)
            left = left if left.shape[1] <= left.shape[2] else left.mT
            found.append(torch.linalg.eigvalsh(left @ left.mT)[:, -1].abs().sqrt() if tight else left.norm(dim=(1, 2)))
        return torch.cat(found) * 1.001

    def work(self, probe: _Probe) -> float:
        """The share of the plain product's multiply-adds that is left, on random tokens."""
        leading = self.tokens @ probe.rows.flatten(0, 1).float().T
        survived = prune(leading, self.tokens, probe.bounds, self.selector).stopped < 0
        return probe.rows.shape[1] / self.w_down.shape[1] + float(survived.float().mean())


def stop_early(
    ops: Backend, w_down: Tensor, selector: Selector, pack: Callable[[Tensor], Matrix], worthwhile: float = WORTHWHILE
) -> EarlyStopping | None:
    """Prepares `w_down`, [E, d_low, d], for early stopping. None if that would leave over `worthwhile` of the work."""
    if min(w_down.shape[1:]) < 2 or w_down.is_meta or not (w_down.amax() - w_down.amin()).isfinite():
        return None
    experts = _Experts(ops, w_down, selector)
    hoped, rank = min((experts.work(experts.probe(rank, experts.values[:, rank])), rank) for rank in experts.ranks)
    if hoped > worthwhile:
        return None
    probe = experts.probe(rank, experts.rest(rank, tight=False))
    if experts.work(probe) > 1.15 * hoped:
        probe = experts.probe(rank, experts.rest(rank, tight=True))
    if experts.work(probe) > worthwhile:
        return None
    survivals = torch.zeros(selector.experts + 1, dtype=torch.int64, device=ops.device)
    return EarlyStopping(pack(probe.rows.flatten(0, 1)), probe.bounds, pack(w_down), survivals)
