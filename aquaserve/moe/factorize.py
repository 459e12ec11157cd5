"""Replaces one expert's gate G by W_up W_down, of lower rank, where that changes its output least.

An error Δ in the gate changes the expert's output by about W_o (a ⊙ Δx), where a = SiLU′(Gx) ⊙ W_p x. Taking a and x
as independent, the mean square of that is tr(M Δ C Δᵀ), with C = E[x xᵀ] and M = W_oᵀW_o ⊙ E[a aᵀ]. Its minimum
keeps the largest singular values of M^½ G C^½. The seed column is given, so the others fit what it leaves of G.

W_p keeps its full rank, and a change Δ′ in it adds W_o (SiLU(Gx) ⊙ Δ′x). As far as SiLU(Gx) goes with a, that cancels
the gate's error. So W_p takes the best Δ′, which is linear in Δ, and M counts only what is left: a Schur complement.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.moe.moments import damped, second_moment

INPUT_DAMPING = 0.6
# Large, because a neuron that the text leaves dormant has no slope and looks free to drop. Some of those fire rarely
# and decisively, such as the ones in a last layer that stop a model from repeating a word.
OUTPUT_DAMPING = 2.0
W_P_DAMPING = 0.1
SLOPE_TOKENS = 4096  # about as many as M needs


class Expert(NamedTuple):
    """The four matrices of an AoE expert, each [outputs, inputs]."""

    w_down: Tensor
    w_up: Tensor
    w_p: Tensor
    w_o: Tensor


def factorize(gate_up: Tensor, out: Tensor, seed: Tensor, x: Tensor, weights: Tensor, d_low: int) -> Expert:
    """Makes an fp32 AoE expert from a routed one. `weights` [T], of mean 1, say how much each input in `x` matters."""
    roots = weights.sqrt().to(x.dtype)[:, None]
    inputs = damped(second_moment(x * roots), INPUT_DAMPING)
    step = max(len(x) // SLOPE_TOKENS, 1)
    cost, compensation = _gate_cost(gate_up.to(x.dtype), out.to(x.dtype), x[::step], roots[::step])
    root = torch.linalg.cholesky(cost, upper=True)

    gate, w_p = gate_up.float().chunk(2)
    towards = inputs @ seed
    from_seed = gate @ towards / (seed @ towards).clamp(min=1e-30)
    rest = root @ (gate - from_seed[:, None] * seed)
    basis = _top_singular_vectors(rest, inputs, d_low - 1)
    w_down = torch.cat([seed[None], basis.T @ rest])
    w_up = torch.cat([from_seed[:, None], torch.linalg.solve_triangular(root, basis, upper=True)], 1)
    return Expert(w_down, w_up, w_p + compensation @ (gate - w_up @ w_down), out.float())


def _gate_cost(gate_up: Tensor, out: Tensor, x: Tensor, roots: Tensor) -> tuple[Tensor, Tensor]:
    """Returns M, up to a factor, and the map from the gate's error to the change in W_p that offsets it."""
    g, u = F.linear(x, gate_up).chunk(2, 1)
    by_gate, by_w_p, overlap = torch.ops.aten.silu_backward(u * roots, g), F.silu(g) * roots, second_moment(out)
    cost = overlap * second_moment(by_gate)
    unit = cost.diagonal().mean().clamp(min=1e-30)
    own, shared = (overlap * second_moment(by_w_p, other) / unit for other in (by_w_p, by_gate))
    compensation = torch.linalg.solve(damped(own, W_P_DAMPING), shared)
    return damped(cost / unit, OUTPUT_DAMPING) - shared.T @ compensation, compensation


def _top_singular_vectors(matrix: Tensor, inputs: Tensor, rank: int) -> Tensor:
    """The first `rank` left singular vectors of matrix · inputs^½, from the smaller of its two Gram matrices."""
    if len(matrix) <= len(inputs):
        return torch.linalg.eigh(matrix @ inputs @ matrix.T).eigenvectors.flip(1)[:, :rank]
    whitened = matrix @ torch.linalg.cholesky(inputs)
    return torch.linalg.qr(whitened @ torch.linalg.eigh(whitened.T @ whitened).eigenvectors.flip(1)[:, :rank]).Q
