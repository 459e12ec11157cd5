"""What the kernels read and write: memory layouts and lists of work, the same for every back end.

Shapes use these letters everywhere:

    T  tokens in a step        H  query heads       D  head size
    L  layers                  J  KV heads          C  J·D, the width of a layer's keys or of its values
    E  experts in a layer      K  experts that a token uses
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, SINKS
from aquaserve.kernels.transfer import upload

MAX_WIDTH = 8  # bits in the widest code
SCALE_BYTES = 2 * PAGE  # a page's scales: one fp16 a token
HOT_STEPS = {2: 0.9957, 4: 0.3352, 8: 0.0308}  # the best uniform step for a standard normal variable, by width

QKV = tuple[Tensor, Tensor, Tensor]  # queries [T, H·D], keys [T, C] and values [T, C]


class Segment(NamedTuple):
    """Queries at consecutive positions of one page. They attend causally to exact pages `first`, …, their own."""

    row: int  # the first query's row in the step
    size: int
    position: int  # the first query's position in its sequence
    first: int
    entry: int  # page `first` is row `entry` of the block table, and later pages follow it


class SealedSegment(NamedTuple):
    """Queries that attend to their sequence's sinks and first `pages` pages, as rebuilt records or as hot copies."""

    row: int
    size: int  # at most PAGE
    pages: int  # at least 1
    start: int  # page p is in scratch slot `start + p`, or is that row of the hot copies' block table
    sinks: int  # the block that holds the sequence's sinks


class Rebuild(NamedTuple):
    """A record, and the scratch slot in which it is followed from layer to layer."""

    block: int
    slot: int


class Seal(NamedTuple):
    """A full exact page to encode."""

    entry: int  # its row in the block table
    page: int  # its index in its sequence
    block: int  # where the record goes
    slot: int  # where its reconstruction goes
    sinks: int  # where the sinks go; read only for page 0


class Heat(NamedTuple):
    """A full exact page to make a hot copy of."""

    entry: int  # its row in the exact pages' block table
    page: int  # its index in its sequence
    target: int  # its row in the hot copies' block table
    sinks: int  # where page 0's sinks go, or −1 if they are not to be written


class Expand(NamedTuple):
    """A scratch slot to write out as an exact page."""

    slot: int
    page: int
    entry: int


class Worklist:
    """Rows of one of the tuples above, at a fixed address, so that a recorded step can be replayed on new work.

    Those tuples are the only statement of the fields' order: Triton derives its offsets, and a test holds C++ to them.
    Rows past the count are zeros. A segment of size 0 is no work, so a launch that was sized for more rows is harmless.
    """

    def __init__(self, kind: type[tuple[int, ...]], capacity: int, device: torch.device) -> None:
        self.kind: Any = kind
        self.host = np.zeros((capacity, len(kind.__annotations__)), np.int32)
        self.data = torch.from_numpy(self.host).to(device)  # on a CPU this is `host` itself
        self.count = np.zeros(1, np.int32)

    def fill(self, rows: Sequence[tuple[int, ...]]) -> "Worklist":
        n, before = len(rows), len(self)
        if n:
            self.host[:n] = rows
        if n < before:
            self.host[n:before] = 0
        self.count[0] = n
        if (n or before) and not self.data.is_cpu:
            upload(self.data, self.host[: max(n, before)])
        return self

    def __len__(self) -> int:
        return int(self.count[0])

    def rows(self) -> list[Any]:
        return [self.kind(*row) for row in self.host[: len(self)].tolist()]

    def column(self, field: str) -> np.ndarray:
        return self.host[: len(self), self.kind._fields.index(field)]


@dataclass(frozen=True)
class Heads:
    """The shape of a model's attention."""

    queries: int  # H
    kv: int  # J
    size: int  # D
    scale: float  # multiplies the scores before the softmax
    dtype: torch.dtype  # of exact keys and values

    @property
    def width(self) -> int:
        return self.kv * self.size

    @property
    def slab_bytes(self) -> int:
        return 2 * PAGE * self.size * self.dtype.itemsize

    @property
    def sink_bytes(self) -> int:
        """One layer's sinks."""
        return 2 * SINKS * self.width * self.dtype.itemsize


@dataclass(frozen=True)
class ExactPages:
    """Pages in the model's dtype.

    A *slab* is one layer's and head's share of a page: keys after RoPE as [D, PAGE], then values as [PAGE, D].
    Slab s = layer·J + head of the page in table row e lies in block `table[e, s // slabs_per_block]`, as slab
    `s % slabs_per_block`. So a page can be spread over blocks smaller than itself, and forms whose pages differ in
    size share one arena without fragmenting it. Unwritten positions may hold anything, NaN included.
    """

    heads: Heads
    arena: Tensor  # uint8 [blocks, bytes in a block]; the bytes in a block are a multiple of 256
    table: Tensor  # int32 [entries, blocks in a page]

    @property
    def slabs_per_block(self) -> int:
        return self.arena.shape[1] // self.heads.slab_bytes


@dataclass(frozen=True)
class Code:
    """How one layer's keys (before RoPE), or its values, are coded.

    Let x be a token's C numbers less `mean`. The *state* of a token is its reconstructed keys followed by its
    reconstructed values, both less their means: 2C numbers, overwritten layer by layer, keys first. Then

        guess = state[:I] @ predict
        z     = (x − guess) @ analyse
        scale = the root mean square of z, rounded to fp16
        code  = for each group of G components of z / scale, the nearest point of the grid of its width
        x̂     = guess + scale · (the grid points) @ synthesize

    So keys (I = C) are predicted from the last layer's, and values (I = 2C) from this layer's keys and the last
    layer's values. In layer 0, I is 0 for keys and C for values. N may be 0. Sums are accumulated in fp32.

    In a record, from byte `offset`: PAGE fp16 scales; then for each group, its PAGE codes as one little-endian
    bit stream (token t at bit t·width), which is 16·width bytes. Packing along tokens leaves no padding at any width.
    """

    mean: Tensor  # fp32 [C]
    predict: Tensor  # fp16 [I, C]
    analyse: Tensor  # fp16 [C, N]
    synthesize: Tensor  # fp16 [N, C]
    widths: Tensor  # int32 [N / G], each 1 to MAX_WIDTH
    grids: Tensor  # fp16 [2^(MAX_WIDTH + 1), G]; rows 2^w to 2^(w+1) − 1 are width w's grid, ascending if G is 1
    offset: int

    @property
    def nbytes(self) -> int:
        return SCALE_BYTES + int(self.widths.sum()) * PAGE // 8

    def to(self, device: torch.device) -> "Code":
        moved: dict[str, Any] = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **moved)

    def starts(self) -> Tensor:
        """int32 [N / G]: the byte of the record at which each group's codes begin."""
        return (self.offset + SCALE_BYTES + (self.widths.cumsum(0) - self.widths) * (PAGE // 8)).int()


@dataclass(frozen=True)
class LayerCode:
    """A layer's two codes. `Backend.load` may return a subclass that adds what its kernels need."""

    layer: int
    keys: Code
    values: Code


@dataclass(frozen=True)
class Records:
    """Sealed pages: one block a record.

    Page 0's first SINKS tokens are coded as if x were 0 and never attended to. Their exact keys (after RoPE) and
    values lie in a block of their own, as [L, 2, SINKS, C] in the model's dtype.
    """

    heads: Heads
    arena: Tensor  # as in ExactPages
    scratch: Tensor  # from Backend.scratch: the state of one page in each slot. It starts as anything, NaN included.
    rope: Tensor  # fp32 [pages, D, PAGE]: for each page, D/2 rows of cosines and then D/2 rows of sines


@dataclass(frozen=True)
class HotBasis:
    """How one layer's keys (after RoPE), or its values, are coded in a hot copy. Each head stands alone:

        z    = (x − mean) @ analyse
        step = HOT_STEPS[width] · the root mean square of z, rounded to fp16
        code = ⌊z / step⌋ + 2^(width − 1), clamped to 0 … 2^width − 1
        x̂    = mean + step · (code − (2^width − 1) / 2) @ synthesize

    Attention never forms x̂: the queries absorb the keys' `synthesize`, and the output takes the values'.
    """

    width: int  # a key of HOT_STEPS
    analyse: Tensor  # fp16 [J, D, D]
    synthesize: Tensor  # fp16 [J, D, D]


@dataclass(frozen=True)
class HotCode:
    """A layer's two bases. `Backend.load_hot` may return a subclass that adds what its kernels need.

    The keys' mean is each page's own. It can be huge, so its score is taken in fp32 from the query as it came.
    Page 0's first SINKS tokens are left out of that mean, coded as if x were the mean, and never attended to.

    A head's *hot slab* is the keys' mean, fp16 [D]; the keys' steps and then the values', fp16 [PAGE] each; the keys'
    codes as int32 [D / n, PAGE]; and the values' as int32 [PAGE / n, D], with n = 32 / width. So a word holds n codes
    that a dot product sums over. The i-th is at bit 16·(i mod 2) + width·⌊i / 2⌋, and one mask exposes two of them.
    """

    layer: int
    keys: HotBasis
    values: HotBasis
    mean: Tensor  # fp32 [C]: the values'
    places: Tensor  # int32 [J, 2]: which of a page's blocks holds each head's slab, and its first byte (128 divides it)

    @property
    def slab_bytes(self) -> int:
        size = self.keys.analyse.shape[1]
        return 2 * size + 2 * SCALE_BYTES + (self.keys.width + self.values.width) * size * PAGE // 8

    def to(self, device: torch.device) -> "HotCode":
        keys, values = (
            HotBasis(b.width, b.analyse.to(device), b.synthesize.to(device)) for b in (self.keys, self.values)
        )
        return HotCode(self.layer, keys, values, self.mean.to(device), self.places.to(device))


@dataclass(frozen=True)
class HotPages:
    """Hot copies, each spread over a few blocks. Sinks lie as in Records."""

    heads: Heads
    arena: Tensor  # as in ExactPages
    table: Tensor  # int32 [entries, blocks in a hot copy]


class Partial(NamedTuple):
    """Attention over some of the keys. Two merge by their log-sum-exp."""

    out: Tensor  # fp32 [T, H·D], already normalized
    lse: Tensor  # fp32 [T, H], natural logarithm


@dataclass(frozen=True)
class Matrix:
    """The weights of a linear layer, or of E of them, arranged as the back end that packed them likes."""

    data: Tensor
    bias: Tensor | None
    outputs: int  # if gated, after gating
    inputs: int
    gated: bool  # the weight's rows are a gate's and then as many others', and the result is SiLU(gate) ⊙ others


@dataclass(frozen=True)
class Selector:
    """How a token's K experts are chosen: by the highest scores, ties going to the lower index."""

    experts: int  # E
    active: int  # K
    by_norm: bool  # an expert's score is the L2 norm of its run of columns; otherwise it has one column, its score
    renormalize: bool  # the shares are a softmax over the K chosen scores; otherwise over all E


class Choice(NamedTuple):
    """Each token's experts, best first. *Pair* t·K + k is token t with its k-th expert."""

    experts: Tensor  # int32 [T, K]
    shares: Tensor  # fp32 [T, K]


class Dispatch(NamedTuple):
    """The pairs, grouped by expert."""

    pairs: Tensor  # int32 [T, K], read flat: expert e's pairs are those from starts[e] to starts[e + 1], ascending
    starts: Tensor  # int32 [E + 1]


class Source(IntEnum):
    """Which columns of its token's row a pair multiplies, when a matrix has I inputs."""

    TOKEN = 0  # x is [T, I]: all of them
    PAIR = 1  # x is [T, K·I]: run k
    EXPERT = 2  # x is [T, E·I]: its expert's run


class Draw(NamedTuple):
    """How to sample one token from one row of logits."""

    seed: int  # 64 bits, unsigned, and already hashed for this token
    temperature: float  # 0 is greedy
    top_p: float
    min_p: float
    top_k: int  # 0 is off; otherwise less than the vocabulary's size
