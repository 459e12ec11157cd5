"""Turns one routed layer into an AoE layer that imitates it on a sample of its inputs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.models.layers.feed_forward import RoutedMoE
from aquaserve.moe.factorize import Expert, factorize
from aquaserve.moe.parallel import parallel_map
from aquaserve.moe.refit import refit
from aquaserve.moe.seed import seed_columns

LEAST_TOKENS = 4096  # an expert that fewer chose also learns from those that came closest to choosing it
OTHER_COLUMNS_NORM = 1 / 32  # relative to the seed column's. They then move the whole norm by 0.05%.


def distil(routed: RoutedMoE, x: Tensor, d_low: int) -> Expert:
    """Fits AoE experts to a routed layer on its inputs `x`. Returns them stacked, in the routed weights' dtype."""
    selector, ffn = routed.selector, routed.gate_up.outputs
    seeds = seed_columns(routed.router.data, x, selector)
    logits = F.linear(x, routed.router.data.to(x.dtype)).float()
    top = logits.topk(selector.active).values
    margins = logits - top[:, -1:]
    log_shares = logits - (top if selector.renormalize else logits).logsumexp(1, keepdim=True)

    def fit(e: int) -> Expert:
        count = max(int((margins[:, e] >= 0).sum()), LEAST_TOKENS)
        # Rounded up, since the CPU's bf16 matmul is compiled anew for each shape.
        mine = margins[:, e].topk(min(-(-count // 512) * 512, len(x))).indices.sort().values
        weights = log_shares[mine, e].softmax(0) * len(mine)
        inputs, gate_up = x[mine], routed.gate_up.data[e]
        expert = factorize(gate_up, routed.down.data[e], seeds[e], inputs, weights, d_low)
        expert = refit(expert, gate_up, inputs, weights)
        expert = _shrink_other_columns(expert, inputs[:: -(-len(mine) // 256)])
        return Expert(*(matrix.to(gate_up.dtype) for matrix in expert))

    size = 4 * (8 * (ffn + x.shape[1]) ** 2 + x.numel())  # a few square matrices in fp32, and copies of the inputs
    return Expert(*map(torch.stack, zip(*parallel_map(fit, range(selector.experts), x.device, size), strict=True)))


def _shrink_other_columns(expert: Expert, x: Tensor) -> Expert:
    """Shrinks W_down's other columns so that the seed column sets the norm. W_up grows to keep the gate the same."""
    low = x.float() @ expert.w_down.T
    ratio = float(low[:, 1:].norm() / low[:, 0].norm().clamp(min=1e-6))
    scale = torch.full_like(low[0], 2.0 ** -math.ceil(math.log2(max(ratio / OTHER_COLUMNS_NORM, 1))))
    scale[0] = 1
    return expert._replace(w_down=expert.w_down * scale[:, None], w_up=expert.w_up / scale)
