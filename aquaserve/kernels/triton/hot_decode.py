"""The loop of a decode over hot pages, which has few queries to share the cost of unpacking the codes.

So codes go from their words to the tensor cores without leaving registers. `layout.HotCode` has the layout.
"""

import triton
import triton.language as tl

from aquaserve.kernels.triton.arithmetic import dot
from aquaserve.kernels.triton.constants import INTERPRETED, PAGE, SINKS
from aquaserve.kernels.triton.hot_encode import find_hot_slab


@triton.jit
def _expose(words: tl.tensor, WIDTH: tl.constexpr, SHIFT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """The codes at every STRIDE bits from SHIFT in both halves of a word, along new axes, as 512 + c in fp16."""
    if STRIDE < 16:
        found = tl.join(_expose(words, WIDTH, SHIFT, 2 * STRIDE), _expose(words, WIDTH, SHIFT + STRIDE, 2 * STRIDE))
    else:  # 0x6000 | 2c is that number, which spares a slow integer conversion
        MASK: tl.constexpr = ((2 << WIDTH) - 2) * 0x10001
        moved = words >> (SHIFT - 1) if SHIFT else words << 1
        if INTERPRETED:
            both = moved & MASK | 0x60006000
            low, high = both.to(tl.int16), (both >> 16).to(tl.int16)
        else:  # the same in one instruction, where the compiler takes three
            PTX: tl.constexpr = "{ .reg .b32 x; lop3.b32 x, $2, $3, 0x60006000, 0xea; mov.b32 {$0, $1}, x; }"
            mask = tl.full(words.shape, MASK, tl.int32)
            low, high = tl.inline_asm_elementwise(PTX, "=h,=h,r,r", [moved, mask], (tl.int16, tl.int16), True, 1)
        found = tl.join(low, high).to(tl.float16, bitcast=True)
    return found


@triton.jit
def _unpack_in_registers(words: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Unpacks words to centred codes, fp16 [rows · 32 / WIDTH, columns], in `unpacked_order`.

    In that order a thread's operands for a tensor core all come from words that it can load whole. So, as long as only
    constants join them here, Triton unpacks in registers and not through shared memory.
    """
    ROWS: tl.constexpr = words.shape[0]
    COLUMNS: tl.constexpr = words.shape[1]
    codes = tl.reshape(_expose(words, WIDTH, 0, WIDTH), [ROWS, COLUMNS, 2, 16 // WIDTH])
    return tl.reshape(tl.permute(codes, 3, 0, 2, 1), [ROWS * 32 // WIDTH, COLUMNS]) - (512 + ((1 << WIDTH) - 1) / 2)


@triton.jit
def unpacked_order(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Reorders the columns: the first pair of codes of every word, then the second of every word, and so on."""
    by_word = tl.reshape(x, [x.shape[0], x.shape[1] * WIDTH // 32, 16 // WIDTH, 2])
    return tl.reshape(tl.permute(by_word, 0, 2, 1, 3), x.shape)


@triton.jit
def _load_halves(halves: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Loads fp16 [COUNT] as words, since Triton loads nothing narrower ahead of its use."""
    both = tl.load(halves.to(tl.pointer_type(tl.int32)) + tl.arange(0, COUNT // 2))
    return tl.reshape(tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)), [COUNT]).to(tl.float16, bitcast=True)


@triton.jit
def _load_words(words: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Loads [ROWS, COLUMNS]. Triton stages a flat load in shared memory in the order given, 16 bytes at a time.

    This order puts side by side the 8 columns of 4 alternate rows that a warp reads at once, so no bank is read twice.
    """
    TWO: tl.constexpr = min(ROWS // 4, 2)
    i = tl.arange(0, ROWS * COLUMNS)
    band, column = i // (4 * COLUMNS), i // 32 % (COLUMNS // 8) * 8 + i % 8
    row = (band // TWO * 4 + i // 8 % 4) * TWO + band % TWO
    flat = tl.load(words + tl.max_contiguous(tl.multiple_of(row * COLUMNS + column, 8), 8))
    tiles = tl.reshape(flat, [ROWS // (TWO * 4), TWO, COLUMNS // 8, 4, 8])
    return tl.reshape(tl.permute(tiles, 0, 3, 1, 2, 4), [ROWS, COLUMNS])


@triton.jit
def scan_for_decode(
    queries: tl.tensor, rest: tl.tensor, turned: tl.tensor, scale: tl.tensor,
    arena: tl.tensor, blocks: tl.tensor, start: tl.tensor, begin: tl.tensor, end: tl.tensor,
    BLOCK: tl.constexpr, PARTS: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A decode's softmax over pages `begin` to `end`: as `hot._scan`, but for `turned` in `unpacked_order`.

    A tensor core takes at least 16 rows but only 8 columns, so here tokens are the rows and queries the columns.
    """
    PAIRS: tl.constexpr = queries.shape[0]
    D: tl.constexpr = queries.shape[1]
    KEY_ROWS: tl.constexpr = D * KEY_WIDTH // 32
    zeros = tl.full([PAGE, PAIRS], 0.0, tl.float32)
    peak, masses, total = tl.full([PAIRS], float("-inf"), tl.float32), zeros, tl.full([D, PAIRS], 0.0, tl.float32)
    for page in tl.range(begin, end, num_stages=5):  # set here, it also loads ahead what feeds no product
        halves, words = find_hot_slab(arena, tl.load(blocks + page * PARTS), start, D, BLOCK)
        k = _unpack_in_registers(_load_words(words, KEY_ROWS, PAGE), KEY_WIDTH)
        v = _unpack_in_registers(_load_words(words + KEY_ROWS * PAGE, PAGE * VALUE_WIDTH // 32, D), VALUE_WIDTH)
        v *= tl.trans(unpacked_order(_load_halves(halves + D + PAGE, PAGE)[None, :], VALUE_WIDTH))
        means = tl.broadcast_to(_load_halves(halves, D)[None, :], [PAGE, D])
        steps = _load_halves(halves + D, PAGE).to(tl.float32)[:, None]

        bias = dot(means, tl.trans(queries), zeros)
        if rest is not None:
            bias = dot(means, tl.trans(rest), bias)
        scores = (dot(tl.trans(k), tl.trans(turned), zeros) * steps + bias) * scale
        scores = tl.where(tl.arange(0, PAGE)[:, None] + page * PAGE >= SINKS, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - higher[None, :]), tl.exp2(peak - higher)[None, :]
        peak, masses = higher, masses * decay + weights  # summed after the loop, since warps must meet for it
        ordered = tl.trans(unpacked_order(tl.trans(weights.to(tl.float16)), VALUE_WIDTH))
        total = dot(tl.trans(v), ordered, total * decay)
    return peak, tl.sum(masses, 0), tl.trans(total)
