"""Turns one routed layer into an AoE layer that imitates it on a sample of its inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.models.layers.feed_forward import RoutedMoE
from aquaserve.moe.factorize import Expert, factorize
from aquaserve.moe.parallel import parallel_map
from aquaserve.moe.refit import refit
from aquaserve.moe.seed import seed_columns

LEAST_TOKENS = 4096  # an expert that fewer chose also learns from those that came closest to choosing it


def full_rank(routed: RoutedMoE) -> int:
    """The d_low at which nothing is lost: the seed column, and the gate's rank."""
    return 1 + min(routed.gate_up.inputs, routed.gate_up.outputs)


def _unchanged(routed: RoutedMoE, seeds: Tensor) -> Expert:
    """The routed experts' own weights. The gate is one of W_down and W_up, and the other is an identity."""
    gate, w_p = routed.gate_up.data.chunk(2, 1)
    experts, ffn, d = gate.shape
    identity = torch.eye(min(ffn, d), dtype=gate.dtype, device=gate.device).expand(experts, -1, -1)
    down, up = (gate, identity) if ffn <= d else (identity, gate)
    return Expert(torch.cat([seeds.to(gate.dtype)[:, None], down], 1), F.pad(up, (1, 0)), w_p, routed.down.data)


def distil(routed: RoutedMoE, x: Tensor, d_low: int) -> Expert:
    """Fits AoE experts to a routed layer on its inputs `x`. Returns them stacked, in the routed weights' dtype."""
    selector, ffn = routed.selector, routed.gate_up.outputs
    seeds = seed_columns(routed.router.data, x, selector)
    if d_low == full_rank(routed):
        return _unchanged(routed, seeds)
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
        expert = _balance(expert, inputs[:: -(-len(mine) // 256)])
        return Expert(*(matrix.to(gate_up.dtype) for matrix in expert))

    size = 4 * (8 * (ffn + x.shape[1]) ** 2 + x.numel())  # a few square matrices in fp32, and copies of the inputs
    return Expert(*map(torch.stack, zip(*parallel_map(fit, range(selector.experts), x.device, size), strict=True)))


def _balance(expert: Expert, x: Tensor) -> Expert:
    """Scales each column of x W_down but the seed to about 1, so that both factors suit one learning rate."""
    scale = (x.float() @ expert.w_down.T).square().mean(0).clamp(min=1e-6).rsqrt()
    scale[0] = 1
    return expert._replace(w_down=expert.w_down * scale[:, None], w_up=expert.w_up / scale)
