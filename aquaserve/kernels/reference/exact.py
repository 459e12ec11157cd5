"""Exact pages: writing them, reading them and attending to them."""

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, SINKS, pages_for
from aquaserve.kernels.layout import QKV, UNSEEN, ExactPages, Heads, HotPages, PartialAttention, Records
from aquaserve.kernels.reference import dense
from aquaserve.kernels.worklist import SealedSegment, Worklist


def slab(pages: ExactPages, entry: int, layer: int, head: int) -> tuple[Tensor, Tensor]:
    """Views of one head's keys and values, both [PAGE, D]."""
    heads = pages.heads
    part, index = divmod(layer * heads.kv + head, pages.slabs_per_block)
    block = pages.arena[int(pages.table[entry, part])]
    k, v = block[index * heads.slab_bytes : (index + 1) * heads.slab_bytes].view(heads.dtype).chunk(2)
    return k.view(heads.size, PAGE).T, v.view(PAGE, heads.size)


def read(pages: ExactPages, entry: int, layer: int) -> tuple[Tensor, Tensor]:
    """A page's keys and values, both fp32 [PAGE, C]."""
    k, v = zip(*(slab(pages, entry, layer, head) for head in range(pages.heads.kv)), strict=True)
    return torch.cat(k, 1).float(), torch.cat(v, 1).float()


def sinks(pages: Records | HotPages, block: int, layer: int) -> Tensor:
    """A view of one layer's sinks, [2, SINKS, C]: keys and then values."""
    size = pages.heads.sink_bytes
    return pages.arena[block, layer * size : (layer + 1) * size].view(pages.heads.dtype).view(2, SINKS, -1)


def store(k: Tensor, v: Tensor, pages: ExactPages, segments: Worklist, layer: int) -> None:
    d = pages.heads.size
    for s in segments.rows():
        page, start = divmod(s.position, PAGE)
        for head in range(pages.heads.kv):
            for target, source in zip(slab(pages, s.entry + page - s.first // PAGE, layer, head), (k, v), strict=True):
                target[start : start + s.size] = source[s.row : s.row + s.size, head * d : (head + 1) * d]


def rotate_and_store(qkv: QKV, rope: Tensor, pages: ExactPages, segments: Worklist, layer: int, out: Tensor) -> None:
    q, k, v = qkv
    keys = k.clone()  # a row may be stored in two pages
    for s in segments.rows():
        rows, positions = slice(s.row, s.row + s.size), s.position + torch.arange(s.size, device=q.device)
        out[rows], keys[rows] = (dense.rotate(x[rows], positions, rope) for x in (q, k))
    store(keys, v, pages, segments, layer)


def attention(q: Tensor, k: Tensor, v: Tensor, heads: Heads, lead: int) -> PartialAttention:
    """Causal grouped-query attention in fp32. The first query is `lead` positions after the first key."""
    groups = q.float().view(len(q), heads.kv, -1, heads.size)
    scores = torch.einsum("tjgd,sjd->tjgs", groups, k.unflatten(1, (heads.kv, -1))) * heads.scale
    if heads.softcap:
        scores = heads.softcap * torch.tanh(scores / heads.softcap)
    distance = lead + torch.arange(len(q), device=q.device)[:, None] - torch.arange(len(k), device=q.device)
    unseen = (distance < 0) | (distance >= heads.window) if heads.window else distance < 0
    scores = scores.masked_fill(unseen[:, None, None], UNSEEN)
    out = torch.einsum("tjgs,sjd->tjgd", scores.softmax(-1), v.unflatten(1, (heads.kv, -1)))
    return PartialAttention(out.flatten(1), scores.logsumexp(-1).flatten(1))


def sealed_pages(heads: Heads, segment: SealedSegment) -> range:
    """The pages that a segment reads."""
    return range(heads.first_seen(segment.position) // PAGE, pages_for(segment.keys))


def merge_sealed(
    q: Tensor, k: Tensor, v: Tensor, pages: Records | HotPages, layer: int, segment: SealedSegment,
    into: PartialAttention,
) -> None:  # fmt: skip
    """Merges the segment's attention over its sinks and its `sealed_pages`, given here, into its rows of `into`."""
    rows, heads = slice(segment.row, segment.row + segment.size), pages.heads
    if heads.first_seen(segment.position) < SINKS:
        k[:SINKS], v[:SINKS] = sinks(pages, segment.sinks, layer)
    first = sealed_pages(heads, segment).start * PAGE
    lead = (segment.position if heads.window else segment.keys) - first
    new = attention(q[rows], k[: segment.keys - first], v[: segment.keys - first], heads, lead)
    share = torch.sigmoid(new.lse - into.lse[rows]).repeat_interleave(heads.size, 1)
    into.out[rows] = torch.lerp(into.out[rows], new.out, share)
    into.lse[rows] = torch.logaddexp(into.lse[rows], new.lse)


def attend(q: Tensor, pages: ExactPages, segments: Worklist, layer: int, into: PartialAttention) -> None:
    for s in segments.rows():
        rows, skipped = slice(s.row, s.row + s.size), s.first % PAGE
        parts = [read(pages, s.entry + i, layer) for i in range(s.position // PAGE - s.first // PAGE + 1)]
        k, v = (torch.cat(part)[skipped:][: s.position + s.size - s.first] for part in zip(*parts, strict=True))
        into.out[rows], into.lse[rows] = attention(q[rows], k, v, pages.heads, s.position - s.first)
