"""Times the cache's kernels on one layer, beside PyTorch's flash attention on contiguous keys and values."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from aquaserve.config.paging import PAGE
from aquaserve.kernels.check.cache import random_codes, random_rope
from aquaserve.kernels.check.hot import PARTS, random_hot_code
from aquaserve.kernels.layout import ExactPages, HotPages, PartialAttention, Records
from aquaserve.kernels.reference import exact
from aquaserve.kernels.worklist import (
    EncodeItem,
    ExpandItem,
    HotEncodeItem,
    RebuildItem,
    SealedSegment,
    Segment,
    Worklist,
)
from gpu.jobs import Jobs
from gpu.scale import HOT_WIDTHS, Scale
from gpu.table import Row
from gpu.timer import race

HOT_TARGET = 2.5  # times flash attention's speed, at least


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
        self.plain = [self.by_head(x).clone(memory_format=torch.contiguous_format) for x in (self.k, self.v)]

    def first(self, entry: int) -> int:
        return entry - entry % self.length

    def work(self, rows: list) -> Worklist:
        return Worklist(type(rows[0]), len(rows), self.ops.device).fill(rows)

    def by_head(self, x: Tensor) -> Tensor:
        return x.view(self.sequences, -1, x.shape[1] // self.heads.size, self.heads.size).transpose(1, 2)

    def store(self) -> None:
        exact.store(self.k, self.v, self.pages, self.whole, 0)

    def sdpa(self, q: Tensor, *, causal: bool) -> Tensor:
        k, v = self.plain
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = F.scaled_dot_product_attention(self.by_head(q), k, v, is_causal=causal, enable_gqa=True)
        return out.transpose(1, 2)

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
    yield bench.attend(f"attend_exact, decode on {shape}", q, last, causal=False)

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

    yield from _hot(bench, q, into, shape)
    pages = bench.work([ExpandItem(e, e % bench.length, e) for e in range(count)])
    ours = partial(ops.expand, records, pages, code, bench.pages)
    yield race(f"expand, {shape}", ours, bench.pages.arena.clone, nbytes=4 * bench.k.nbytes, note="beside a copy")


def _hot_kernels(
    bench: _Bench, q: Tensor, into: PartialAttention
) -> tuple[Callable[[], None], Callable[[], None], int]:
    """Encoding, attending, and the bytes that it reads."""
    ops, heads, count, length = bench.ops, bench.heads, bench.count, bench.length
    code = random_hot_code(heads, 0, HOT_WIDTHS, torch.Generator().manual_seed(0))
    block = -(-(int(code.places[:, 1].max()) + max(code.slab_bytes())) // 256) * 256
    arena = torch.zeros(PARTS * count + bench.sequences, block, dtype=torch.uint8, device=ops.device)
    hot = HotPages(heads, arena, torch.randperm(PARTS * count, device=ops.device).int().view(count, PARTS))
    nbytes, code = count * sum(code.slab_bytes()), ops.pack_hot_code(code)
    items = bench.work([HotEncodeItem(e, e % length, e, PARTS * count + e // length) for e in range(count)])
    earlier = bench.work(
        [SealedSegment(s, 1, length * PAGE, s * length, PARTS * count + s) for s in range(bench.sequences)]
    )
    encode = partial(ops.encode_hot, hot, items, code, bench.pages, 0)
    return encode, partial(ops.attend_hot, q, hot, earlier, code, into), nbytes


def _hot(bench: _Bench, q: Tensor, into: PartialAttention, shape: str) -> Iterator[Row]:
    encode, attend, nbytes = _hot_kernels(bench, q, into)
    yield race(f"encode_hot, {shape}", encode, bench.pages.arena.clone, note="beside a copy")
    yield race(f"attend_hot, 3 bits, decode on {shape}", attend, lambda: bench.sdpa(q, causal=False), nbytes=nbytes)


def _hot_target(scale: Scale) -> Iterator[Row]:
    """A decode's whole attention, its unfinished page included."""
    sequences, context = scale.hot_target
    bench, q = _Bench(scale, sequences, context), scale.random(sequences, scale.hidden)
    own = bench.work(
        [Segment(s, 1, context - 1, (bench.length - 1) * PAGE, (s + 1) * bench.length - 1) for s in range(len(q))]
    )
    into = bench.ops.empty_attention(q, bench.heads)
    encode, attend_hot, _ = _hot_kernels(bench, q, into)
    encode()

    def whole() -> None:
        bench.ops.attend_exact(q, bench.pages, own, 0, into)
        attend_hot()

    row = race("", whole, lambda: bench.sdpa(q, causal=False))
    ours, theirs = row.seconds, row.baseline_seconds
    assert ours and theirs
    name = f"target: hot decode on {sequences} × {context} tokens, times flash's speed"
    yield Row(name, theirs / ours, scale.target(HOT_TARGET), ours, theirs, "at least", at_least=True)


def jobs(scale: Scale) -> Jobs:
    shapes = dict.fromkeys((*scale.decodes, scale.hot_target))
    decodes: Jobs = [(f"timing a decode on {s} × {n} tokens", partial(_decode, scale, s, n)) for s, n in shapes]
    return [
        ("timing a prefill", partial(_prefill, scale)),
        *decodes,
        ("timing hot decode", partial(_hot_target, scale)),
    ]
