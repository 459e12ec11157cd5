"""A decode's whole attention."""

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, SINKS
from aquaserve.kernels.layout import QKV, Activation, ExactPages, HotCode, HotPages
from aquaserve.kernels.reference import dense, exact
from aquaserve.kernels.reference.hot import read as read_hot
from aquaserve.kernels.worklist import Worklist


def attend(
    qkv: QKV, rope: Tensor, pages: ExactPages, decodes: Worklist, splits: Worklist, layer: int,
    hot: tuple[HotPages, HotCode] | None, out: Tensor, sink_bias: Tensor | None = None,
) -> None:  # fmt: skip
    heads, shares = pages.heads, splits.rows()
    for one in (decode for decode in decodes.rows() if decode.size):
        q, k, v = (x[one.row : one.row + 1] for x in qkv)
        q, k = (dense.rotate(x, torch.full((1,), one.position, device=q.device), rope) for x in (q, k))
        for head in range(heads.kv):
            for target, source in zip(exact.slab(pages, one.entry, layer, head), (k, v), strict=True):
                target[one.position % PAGE] = source.view(heads.kv, -1)[head]
        earlier = [(s.start, page) for s in shares[one.split :][: one.splits] for page in range(s.begin, s.end)]
        parts = [read_hot(*hot, sum(at)) if hot else exact.read(pages, sum(at), layer) for at in earlier]
        first = earlier[0][1] * PAGE if earlier else one.first  # the position of the first key that is read
        seen = torch.arange(one.first, one.position + 1, device=q.device) % PAGE
        k, v = (
            torch.cat([torch.cat([own[:0], *(part[half] for part in parts)])[: one.first - first], own[seen]])
            for half, own in enumerate(exact.read(pages, one.entry, layer))
        )
        if hot and one.first and heads.first_seen(one.position) < SINKS:
            k[:SINKS], v[:SINKS] = exact.sinks(hot[0], one.sinks, layer)
        y, lse = exact.attention(q, k, v, heads, one.position - first)
        out[one.row] = (y if sink_bias is None else dense.gate(y, lse, Activation.SIGMOID, sink_bias))[0]
