"""What the kernels read and write: tensors and their layouts, the same for every back end.

Shapes use these letters everywhere:

    T  tokens in a step        H  query heads       D  head size
    L  layers                  J  KV heads          C  J·D, the width of a layer's keys or of its values
    E  experts in a layer      K  experts that a token uses
"""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, SINKS
from aquaserve.parallel.share import Share

MAX_WIDTH = 8  # bits in the widest code
SCALE_BYTES = 2 * PAGE  # a page's scales: one fp16 a token
BAND = 16  # the components of a head that have one width in a hot copy
HOT_STEPS = {2: 0.9957, 4: 0.3352, 8: 0.0308}  # the best uniform step for a standard normal variable, by width
# A token's step grows until none of its components lies further out than so many standard deviations. A few tokens
# have most of their size in one band, and clipping that costs OLMo 2 fifteen times what all the rounding does.
HOT_REACH = 3.5
# The score of a key outside a query's window. It is finite, since some of the queries of a segment may see none of a
# form's keys, and a power of two, so that scaling it rounds nothing.
UNSEEN = -(2.0**100)
CLAMPED_SLOPE, CLAMPED_LIMIT = 1.702, 7.0
TAPS = 4  # of a recurrent layer's convolution
STATE_COLUMNS = 32  # of a tile of a recurrent state
ALL_EXPERTS = range(2**30)

QKV = tuple[Tensor, Tensor, Tensor]  # queries [T, H·D], keys [T, C] and values [T, C]


@dataclass(frozen=True)
class Heads:
    """The shape of a model's attention."""

    queries: int  # H
    kv: int  # J
    size: int  # D
    scale: float  # multiplies the scores before the softmax
    dtype: torch.dtype  # of exact keys and values
    window: int = 0  # if not 0, a query sees only so many keys, its own included. It is at least PAGE.
    softcap: float = 0.0  # if not 0, a score s becomes softcap · tanh(s / softcap)

    @property
    def width(self) -> int:
        return self.kv * self.size

    def first_seen(self, position: int) -> int:
        """The first key that a query at this position sees."""
        return max(position - self.window + 1, 0) if self.window else 0

    def sliced(self, slices: int) -> "Heads":
        """One of so many equal shares of the heads."""
        return replace(self, queries=self.queries // slices, kv=self.kv // slices)

    def shared(self, share: Share) -> "Heads":
        """One worker's heads."""
        return replace(self, queries=len(share.heads(self.queries)), kv=len(share.heads(self.kv)))

    @property
    def slab_bytes(self) -> int:
        return 2 * PAGE * self.size * self.dtype.itemsize

    @property
    def sink_bytes(self) -> int:
        """One layer's sinks."""
        return 2 * SINKS * self.width * self.dtype.itemsize


@dataclass(frozen=True)
class ExactPages:
    """The paged KV cache in the model's dtype, and its block table.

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

    So keys are predicted from the last layer's keys (I = C) or its keys and values (I = 2C), and values (I = 2C) from
    this layer's keys and the last layer's values. In layer 0, I is 0 for keys and C for values. N may be 0. A back end
    may round its operands to 16 bits, as long as its state stays within `check.cache.DRIFT_LIMIT` of fp32's.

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
    """How a layer's keys and values are coded in a record. `Backend.pack_code` may return a subclass."""

    layer: int
    keys: Code
    values: Code


@dataclass(frozen=True)
class Records:
    """Full pages, compressed across layers into a *record* of one block each, and the scratch that decodes them.

    Page 0's first SINKS tokens are coded as if x were 0 and never attended to. Their exact keys (after RoPE) and
    values lie in a block of their own, as [L, 2, SINKS, C] in the model's dtype.
    """

    heads: Heads
    arena: Tensor  # as in ExactPages
    scratch: Tensor  # from Backend.scratch: the state of one page in each slot. It starts as anything, NaN included.
    rope: Tensor  # fp32 [pages, D, PAGE]: for each page, D/2 rows of cosines and then D/2 rows of sines


@dataclass(frozen=True)
class HotBasis:
    """How one layer's keys (after RoPE), or its values, are coded in a hot copy. Each head stands alone, and
    each *band* of BAND of its components has a width of its own:

        z    = (x − mean) @ analyse
        s    = HOT_STEPS[width] · z
        step = the root mean square of s, or its largest size over HotCode.reach if that is more, rounded to fp16
        code = ⌊z / step⌋ + 2^(width − 1), clamped to 0 … 2^width − 1
        x̂    = mean + step · (code − (2^width − 1) / 2) @ synthesize

    Attention never forms x̂: the queries absorb the keys' `synthesize`, and the output takes the values'.
    """

    widths: Tensor  # int32 [J, D / BAND], each a key of HOT_STEPS
    analyse: Tensor  # fp16 [J, D, D]
    synthesize: Tensor  # fp16 [J, D, D]

    def steps(self) -> Tensor:
        """fp32 [J, D]: HOT_STEPS at each component's width."""
        steps = sum(step * (self.widths == width) for width, step in HOT_STEPS.items())
        return torch.as_tensor(steps).repeat_interleave(BAND, 1)


@dataclass(frozen=True)
class HotCode:
    """How a layer's keys and values are coded in a hot copy. `Backend.pack_hot_code` may return a subclass.

    The keys' mean is each page's own. It can be huge, so its score is taken in fp32 from the query as it came.
    Page 0's first SINKS tokens are left out of that mean, coded as if x were the mean, and never attended to.

    A head's *hot slab* is the keys' mean, fp16 [D]; the keys' steps and then the values', fp16 [PAGE] each; each band
    of the keys as int32 [BAND / n, PAGE]; and each of the values as int32 [PAGE / n, BAND], with n = 32 / width. So a
    word holds n codes that a dot product sums over. The i-th is at bit 16·(i mod 2) + width·⌊i / 2⌋, and one mask
    exposes two of them.
    """

    layer: int
    keys: HotBasis
    values: HotBasis
    mean: Tensor  # fp32 [C]: the values'
    places: Tensor  # int32 [J, 2]: which of a page's blocks holds each head's slab, and its first byte (128 divides it)
    reach: float = field(default=HOT_REACH, kw_only=True)  # the same in all of a model's layers

    def slab_bytes(self) -> list[int]:
        """The size of each head's hot slab."""
        size, widths = self.keys.analyse.shape[1], (self.keys.widths + self.values.widths).sum(1)
        return [2 * size + 2 * SCALE_BYTES + bits * BAND * PAGE // 8 for bits in widths.tolist()]


@dataclass(frozen=True)
class HotPages:
    """*Hot copies*: full pages, quantized so that attention can read them directly. Sinks lie as in Records."""

    heads: Heads
    arena: Tensor  # as in ExactPages
    table: Tensor  # int32 [entries, blocks in a hot copy]


@dataclass(frozen=True)
class Recurrence:
    """The shape of a recurrent layer: Mamba-2, or the gated delta rule.

    A token's queries, keys and values first pass a causal convolution, channel by channel, and SiLU. Each head has a
    state S, fp32 [key_size, value_size]. With `RecurrentWeights`, and the token's two gates a and b for that head:

        Δ = softplus(a + step_bias)      S ← exp(−rate · Δ) · S      S ← S + k uᵀ      y = Sᵀq + skip · v

    In Mamba-2, u = Δ · v. In the delta rule u = sigmoid(b) · (v − Sᵀk), k has a norm of 1, and q of 1 / √key_size.
    """

    delta_rule: bool
    key_heads: int  # each serves as many consecutive heads
    heads: int
    key_size: int  # a power of two
    value_size: int  # a multiple of STATE_COLUMNS

    def shared(self, share: Share) -> "Recurrence":
        """One worker's heads."""
        return replace(self, key_heads=len(share.heads(self.key_heads)), heads=len(share.heads(self.heads)))

    @property
    def widths(self) -> list[int]:
        """Of a token's queries, keys and values."""
        return [self.key_heads * self.key_size] * 2 + [self.heads * self.value_size]

    @property
    def channels(self) -> int:
        return sum(self.widths)

    @property
    def tile_bytes(self) -> int:
        return 4 * self.key_size * STATE_COLUMNS

    @property
    def tile_channels(self) -> int:
        """How many channels' last inputs one tile holds."""
        return self.key_size * STATE_COLUMNS // TAPS

    @property
    def state_tiles(self) -> int:
        """The tiles of all heads' S."""
        return self.heads * self.value_size // STATE_COLUMNS

    @property
    def tiles(self) -> int:
        """The tiles of one layer's whole state."""
        return self.state_tiles + -(-self.channels // self.tile_channels)


class RecurrentWeights(NamedTuple):
    """What a recurrent layer has between its two projections. All are fp32, and all but the first two are [heads]."""

    taps: Tensor  # [TAPS, channels]; the last multiplies the token's own input
    bias: Tensor  # [channels]
    rate: Tensor
    step_bias: Tensor
    skip: Tensor


@dataclass(frozen=True)
class States:
    """Sequences' recurrent states, and their block table.

    A state is cut into *tiles* of one size, so that it fills blocks of any size. For each layer there are the tiles of
    each head's S, fp32 [key_size, STATE_COLUMNS], and then those of the convolution, fp32 [TAPS, tile_channels], whose
    first TAPS − 1 rows are the last inputs. Tiles lie in blocks as the slabs of ExactPages do.
    """

    shape: Recurrence
    arena: Tensor  # as in ExactPages
    table: Tensor  # int32 [entries, blocks in a state]

    @property
    def tiles_per_block(self) -> int:
        return self.arena.shape[1] // self.shape.tile_bytes


class PartialAttention(NamedTuple):
    """The output of attention over some of the keys, with the log-sum-exp by which two such outputs merge."""

    out: Tensor  # fp32 [T, H·D], already normalized
    lse: Tensor  # fp32 [T, H], natural logarithm


class Activation(IntEnum):
    """How a gate g acts on a number x."""

    SILU = 0  # SiLU(g) · x
    GELU = 1  # GELU(g) · x, in the approximation by tanh
    CLAMPED = 2  # g · sigmoid(CLAMPED_SLOPE · g) · (x + 1), with g at most CLAMPED_LIMIT and x within it
    SIGMOID = 3  # sigmoid(g) · x


@dataclass(frozen=True)
class Matrix:
    """The weights of a linear layer, or of E of them, arranged as the back end that packed them likes."""

    data: Tensor
    bias: Tensor | None
    outputs: int  # if gated, after gating
    inputs: int
    gated: bool  # the weight's rows are a gate's and then as many others', and the gate acts on the others
    activation: Activation = Activation.SILU  # in this way

    @property
    def dtype(self) -> torch.dtype:
        """The model's, even if the weights are held in fewer bits."""
        return self.data.dtype


class Product(NamedTuple):
    """A linear layer as a decoder uses it."""

    matrix: Matrix
    normed: bool = False  # by `normed_linear`
    added: bool = False  # to a residual
    source: "ExpertInput | None" = None  # if it is by `grouped_linear`
    active: int = 0  # and then K
    has_gate: bool = False


@dataclass(frozen=True)
class Selector:
    """How a token's K experts are chosen: by the highest scores, ties going to the lower index."""

    experts: int  # E
    active: int  # K
    by_norm: bool  # an expert's score is the L2 norm of its run of columns; otherwise it has one column, its score
    renormalize: bool  # the shares are a softmax over the K chosen scores; otherwise over all E
    sigmoid: bool = False  # a share is instead its score's sigmoid, over the sum of the K chosen if `renormalize`
    rest_scale: float = 1.0  # in a norm, this multiplies every column of a run but the first


class NormBounds(NamedTuple):
    """How far each expert's norm can be from a, the norm of a token's projection on its leading singular vectors.

    It is from a − error·‖x‖ to √((a + error·‖x‖)² + (rest·‖x‖)²), and either end may be off by `rounding` of itself.
    """

    rest: Tensor  # fp32 [E]: at least the largest singular value of what those vectors leave
    error: Tensor  # fp32 [E]
    rounding: float
    tolerance: float  # if shares are over all E, an expert stops only with its two ends as close as this


class Survivors(NamedTuple):
    """The experts that can still be among a token's K. At least K can."""

    experts: Tensor  # int32 [T, E]: column e has e, or E if expert e has stopped
    stopped: Tensor  # fp32 [T, E]: a stopped expert's a, and otherwise −1


class TopKOutput(NamedTuple):
    """The experts chosen for each token, best first. *Pair* t·K + k is token t with its k-th expert."""

    experts: Tensor  # int32 [T, K]
    shares: Tensor  # fp32 [T, K]


class Dispatch(NamedTuple):
    """A step's (token, expert) pairs, grouped by expert."""

    pairs: Tensor  # int32 [T, K], read flat: expert e's pairs are those from starts[e] to starts[e + 1], ascending
    starts: Tensor  # int32 [E + 1]

    def among(self, experts: range) -> "Dispatch":
        """The pairs of these experts alone, for a matrix that has no others."""
        return Dispatch(self.pairs, self.starts[experts.start : experts.stop + 1])


class ExpertInput(IntEnum):
    """Which columns of its token's row a pair multiplies, when a matrix has I inputs."""

    TOKEN = 0  # x is [T, I]: all of them
    PAIR = 1  # x is [T, K·I]: run k
    EXPERT = 2  # x is [T, E·I]: its expert's run


# How to sample one token from one row of logits. `Draw` in cpu/csrc/kernels.h has the same fields.
DRAW = np.dtype(
    [
        ("seed", "u8"),  # the request's
        ("index", "i4"),  # of the token in the output. Its random numbers depend on this and the seed alone.
        ("temperature", "f4"),  # 0 is greedy
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("top_k", "i4"),  # 0 is off; otherwise less than the vocabulary's size
        ("repetition_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("counts", "i4"),  # its row in the table of token counts, or −1 if it has no penalty
        ("mask", "i4"),  # its row among the grammars' masks, or −1
    ]
)


class Draws(NamedTuple):
    """A batch's DRAW records, on the host and on the device."""

    host: np.ndarray
    data: Tensor  # int32 [rows, fields]
