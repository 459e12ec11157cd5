"""Times the cache's kernels on one layer, beside the faster of cuDNN's and flash attention on plain tensors."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from random_model import HOT_WIDTHS
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from aquaserve.config.paging import HALF_PAGE, PAGE
from aquaserve.kernels.check.cache import random_codes, random_rope
from aquaserve.kernels.check.hot import PARTS, random_hot_code
from aquaserve.kernels.layout import ExactPages, HotCode, HotPages, PartialAttention, Records
from aquaserve.kernels.transfer import Uploads
from aquaserve.kernels.worklist import (
    EncodeItem,
    ExpandItem,
    HotEncodeItem,
    RebuildItem,
    SealedSegment,
    Segment,
    Worklist,
)
from aquaserve.kv_cache.decodes import DecodeWork
from gpu.jobs import Jobs
from gpu.scale import Scale
from gpu.table import Row
from gpu.timer import fastest_attention, race

HOT_TARGET = 2  # times the speed of torch's best, at least


class _Bench:
    """Sequences of `context` tokens, stored in shuffled blocks. Page p of sequence s is entry s · `length` + p."""

    def __init__(self, scale: Scale, sequences: int, context: int) -> None:
        self.scale, self.ops, self.heads = scale, scale.backend(), scale.heads
        self.sequences, self.length = sequences, context // PAGE
        self.count = count = sequences * self.length
        arena = torch.empty(count, self.heads.kv * self.heads.slab_bytes, dtype=torch.uint8, device=scale.device)
        self.pages = ExactPages(self.heads, arena, torch.randperm(count, device=scale.device).int()[:, None])
        self.k, self.v = (scale.random(count * PAGE, self.heads.width) for _ in "kv")
        self.whole = self.work(
            [Segment(e * PAGE, PAGE, e % self.length * PAGE, 0, self.first(e)) for e in range(count)]
        )
        self.store()
        self.backend: SDPBackend | None = None
        self.plain = [self.by_head(x).clone(memory_format=torch.contiguous_format) for x in (self.k, self.v)]

    def first(self, entry: int) -> int:
        return entry - entry % self.length

    def work(self, rows: list) -> Worklist:
        return Worklist(type(rows[0]), len(rows), self.ops.device).fill(rows)

    def by_head(self, x: Tensor) -> Tensor:
        return x.view(self.sequences, -1, x.shape[1] // self.heads.size, self.heads.size).transpose(1, 2)

    def store(self) -> None:
        slabs = self.pages.arena.view(self.heads.dtype).view(self.count, self.heads.kv, 2, -1)
        k, v = (x.view(self.count, PAGE, self.heads.kv, -1).transpose(1, 2) for x in (self.k, self.v))
        slabs[self.pages.table.flatten().long()] = torch.stack([k.mT.flatten(2), v.flatten(2)], 2)

    def sdpa(self, q: Tensor, *, causal: bool) -> Tensor:
        call = partial(F.scaled_dot_product_attention, self.by_head(q), *self.plain, is_causal=causal, enable_gqa=True)
        self.backend = self.backend or fastest_attention(call)
        with sdpa_kernel(self.backend):
            return call().transpose(1, 2)

    def attend(self, name: str, q: Tensor, segments: Worklist, *, causal: bool) -> Row:
        into = self.ops.empty_attention(q, self.heads)

        def ours() -> Tensor:
            self.ops.attend_exact(q, self.pages, segments, 0, into)
            return into.out

        nbytes, flops = (0, 2 * q.numel() * self.length * PAGE) if causal else (2 * self.k.nbytes, 0)
        return race(name, ours, lambda: self.sdpa(q, causal=causal), nbytes=nbytes, flops=flops)


def _prefill(scale: Scale) -> Iterator[Row]:
    tokens = max(scale.tokens)
    bench = _Bench(scale, 1, tokens)
    qkv = scale.random(tokens, scale.hidden), bench.k, bench.v
    rope, turned = random_rope(bench.length, scale.heads.size).to(scale.device), torch.empty_like(qkv[0])
    fused = partial(bench.ops.rotate_and_store, qkv, rope, bench.pages, bench.whole, 0, turned)
    nbytes = 2 * sum(x.nbytes for x in qkv)
    yield race(f"rotate_and_store, T={tokens}", fused, lambda: torch.cat(qkv, 1), nbytes=nbytes, note="beside a copy")
    bench.store()
    yield bench.attend(
        f"attend_exact, prefill of {tokens}", scale.random(tokens, scale.hidden), bench.whole, causal=True
    )


def _decode(scale: Scale, sequences: int, context: int) -> Iterator[Row]:
    bench, shape = _Bench(scale, sequences, context), f"{sequences} × {context} tokens"
    ops, heads, count, q = bench.ops, bench.heads, bench.count, scale.random(sequences, scale.hidden)
    last = bench.work([Segment(s, 1, context - 1, 0, s * bench.length) for s in range(sequences)])
    yield _fused(bench, None, f"attend_decodes, exact, {shape}", 2 * bench.k.nbytes)

    codes = random_codes(2, heads.width, 1, torch.Generator().manual_seed(0))
    code, block = ops.pack_code(codes[1]), -(-(codes[1].values.offset + codes[1].values.nbytes) // 256) * 256
    arena = torch.zeros(count + sequences, block, dtype=torch.uint8, device=scale.device)
    rope = random_rope(bench.length, heads.size).to(scale.device)
    records = Records(heads, arena, ops.scratch(count, heads, ops.device).normal_(), rope)
    seals = bench.work([EncodeItem(e, e % bench.length, e, e, count + e // bench.length) for e in range(count)])
    rebuilds = bench.work([RebuildItem(e, e) for e in range(count)])

    def products(name: str, kernel: partial[None], depth: int) -> Row:
        """PyTorch has no such operation. One product of as many multiply-adds is a floor for any that it could have."""
        x, matrix = scale.random(count * PAGE, depth * heads.width), scale.random(depth * heads.width, heads.width)
        flops = 2 * x.numel() * heads.width
        return race(
            f"{name}, {shape}", kernel, lambda: x @ matrix, flops=flops, note="beside its matrix products alone"
        )

    yield products("encode", partial(ops.encode, records, seals, code, bench.pages, 0), 10)
    yield products("rebuild", partial(ops.rebuild, records, rebuilds, code), 5)
    earlier = bench.work(
        [SealedSegment(s, 1, bench.length * PAGE, s * bench.length, count + s) for s in range(sequences)]
    )
    into = ops.empty_attention(q, heads)
    ops.attend_exact(q, bench.pages, last, 0, into)
    ours = partial(ops.attend_records, q, records, earlier, code, into)
    yield race(f"attend_records, decode on {shape}", ours, lambda: bench.sdpa(q, causal=False))

    yield from _hot(bench, shape)
    pages = bench.work([ExpandItem(e, e % bench.length, e) for e in range(count)])
    ours = partial(ops.expand, records, pages, code, bench.pages)
    yield race(f"expand, {shape}", ours, bench.pages.arena.clone, nbytes=4 * bench.k.nbytes, note="beside a copy")


def _hot_copies(bench: _Bench) -> tuple[HotPages, HotCode, Callable[[], None], int]:
    """The copies and their code, a call that encodes them again, and their bytes."""
    ops, heads, count, length = bench.ops, bench.heads, bench.count, bench.length
    code = random_hot_code(heads, 0, HOT_WIDTHS, torch.Generator().manual_seed(0))
    block = -(-(int(code.places[:, 1].max()) + max(code.slab_bytes())) // 256) * 256
    arena = torch.zeros(PARTS * count + 1, block, dtype=torch.uint8, device=ops.device)
    hot = HotPages(heads, arena, 1 + torch.randperm(PARTS * count, device=ops.device).int().view(count, PARTS))
    nbytes, code = count * sum(code.slab_bytes()), ops.pack_hot_code(code)
    items = bench.work([HotEncodeItem(e, e % length, e, 0) for e in range(count)])
    encode = partial(ops.encode_hot, hot, items, code, bench.pages, 0)
    encode()
    return hot, code, encode, nbytes


def _fused(bench: _Bench, hot: tuple[HotPages, HotCode] | None, name: str, nbytes: int) -> Row:
    """A decode's whole attention, as the engine plans it: with RoPE, its unfinished page and the merge."""
    ops, heads, rows = bench.ops, bench.heads, np.arange(bench.sequences)
    qkv = tuple(bench.scale.random(len(rows), n * heads.size) for n in (heads.queries, heads.kv, heads.kv))
    work, uploads = DecodeWork(len(rows), max(ops.splits_at_once() // heads.kv, 1), 0, ops.device), Uploads()
    context, start = bench.length * PAGE + 0 * rows, rows * bench.length
    work.fill(np.array([rows, context - 1, context - PAGE, start + bench.length - 1, 0 * rows, start]), uploads)
    uploads.send()
    rope, out = random_rope(bench.length, heads.size).to(ops.device), torch.empty_like(qkv[0])
    ours = partial(ops.attend_decodes, qkv, rope, bench.pages, work.decodes, work.splits, 0, hot, out)
    row = race(name, ours, lambda: bench.sdpa(qkv[0], causal=False), nbytes=nbytes)
    return replace(row, note=f"{row.note}, beside {bench.backend and bench.backend.name}")


def _hot(bench: _Bench, shape: str) -> Iterator[Row]:
    hot, code, encode, nbytes = _hot_copies(bench)
    yield race(f"encode_hot, {shape}", encode, bench.pages.arena.clone, note="beside a copy")
    yield _fused(bench, (hot, code), f"attend_decodes, 3 bits, {shape}", nbytes)


def _hot_targets(scale: Scale) -> Iterator[Row]:
    sequences, context = scale.hot_target
    for count in dict.fromkeys((sequences, 1)):
        bench = _Bench(scale, count, context)
        hot, code, _, nbytes = _hot_copies(bench)
        row = _fused(bench, (hot, code), f"hot decode on {count} × {context} tokens, times torch's speed", nbytes)
        assert row.seconds and row.baseline_seconds
        limit = scale.target(HOT_TARGET) if count == sequences else None
        yield replace(row, found=row.baseline_seconds / row.seconds, limit=limit, at_least=True)

    tokens = min(max(scale.tokens), context)
    q, rows = scale.random(tokens, scale.hidden), range(0, tokens, HALF_PAGE)
    chunk, into = (
        bench.work([SealedSegment(row, HALF_PAGE, context, 0, 0) for row in rows]),
        bench.ops.empty_attention(q, bench.heads),
    )
    ours, bench.backend = (
        partial(bench.ops.attend_hot, q, hot, chunk, code, PartialAttention(*(x.zero_() for x in into))),
        None,
    )
    name = f"attend_hot, {tokens} queries on {context} tokens"
    yield race(name, ours, lambda: bench.sdpa(q, causal=False), flops=4 * q.numel() * context)


def target_jobs(scale: Scale) -> Jobs:
    return [("timing attention to hot copies", partial(_hot_targets, scale))]


def jobs(scale: Scale) -> Jobs:
    decodes: Jobs = [(f"timing a decode on {s} × {n} tokens", partial(_decode, scale, s, n)) for s, n in scale.decodes]
    return [("timing a prefill", partial(_prefill, scale)), *decodes]
