"""The loop of a decode over hot pages, which has few queries to share the cost of unpacking the codes.

So codes go from their words to the tensor cores without leaving registers, by a shift and a mask for each two. The bits
of a code c, read as fp16, are the subnormal number c · 2⁻²⁴. That factor, and the codes' centres, are taken out of the
products afterwards. `layout.HotCode` has the layout.
"""

import triton
import triton.language as tl

from aquaserve.kernels.triton.arithmetic import cap_and_hide, dot
from aquaserve.kernels.triton.bands import find_band, key_quads, loaded_turns, value_quads, widths_of
from aquaserve.kernels.triton.constants import INTERPRETED, PAGE, SINKS
from aquaserve.kernels.triton.hot_encode import find_hot_slab

_UNIT = tl.constexpr(2.0**24)


@triton.jit
def _pair(words: tl.tensor, shift: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The code at bit `shift` of each half of a word, as fp16, along a new axis."""
    if INTERPRETED:
        both = words >> shift & mask
    else:  # the same, in a form that the compiler can't split into halves
        PTX: tl.constexpr = "{ .reg .b32 x; shr.u32 x, $1, $2; and.b32 $0, x, $3; }"
        both = tl.inline_asm_elementwise(PTX, "=r,r,r,r", [words, shift, mask], tl.int32, True, 1)
    return tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@triton.jit
def _unpack_in_registers(words: tl.tensor, turn: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Unpacks quads to fp16 [rows · 4, columns], in `unpacked_order`. `turn` is as in `bands.expose_quads`.

    In that order a thread's operands for a tensor core all come from words that it can load whole. So Triton unpacks
    in registers and not through shared memory.
    """
    shift, mask = 2 * turn * width & 15, ((1 << width) - 1) * 0x10001
    codes = tl.join(_pair(words, shift, mask), _pair(words, shift + width, mask))
    return tl.reshape(tl.permute(codes, 3, 0, 2, 1), [words.shape[0] * 4, words.shape[1]])


@triton.jit
def _centres(bands: tl.tensor, component: tl.tensor) -> tl.tensor:
    return ((1 << find_band(bands, component)[1]) - 1) * 0.5


@triton.jit
def unpacked_order(x: tl.tensor) -> tl.tensor:
    """Reorders the columns: the first pair of every quad, and then the second of every quad."""
    return tl.reshape(tl.permute(tl.reshape(x, [x.shape[0], x.shape[1] // 4, 2, 2]), 0, 2, 1, 3), x.shape)


@triton.jit
def _load_halves(halves: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Loads fp16 [COUNT] as words, since Triton loads nothing narrower ahead of its use."""
    both = tl.load(halves.to(tl.pointer_type(tl.int32)) + tl.arange(0, COUNT // 2))
    return tl.reshape(tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)), [COUNT]).to(tl.float16, bitcast=True)


@triton.jit
def _load_order(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each word of a flat load, the row and first column of its run of 8. Triton stages them in the order given.

    This order puts side by side the 8 columns of 4 alternate rows that a warp reads at once, so no bank is read twice.
    """
    i = tl.arange(0, ROWS * COLUMNS)
    stripe, column = i // (4 * COLUMNS), i // 32 % (COLUMNS // 8) * 8
    return (stripe // 2 * 4 + i // 8 % 4) * 2 + stripe % 2, column


@triton.jit
def _load_quads(words: tl.tensor, order: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Loads words whose offsets are in `_load_order`, as [rows, COLUMNS]."""
    ROWS: tl.constexpr = order.shape[0] // COLUMNS
    tiles = tl.reshape(tl.load(words + (order + tl.arange(0, order.shape[0]) % 8)), [ROWS // 8, 2, COLUMNS // 8, 4, 8])
    return tl.reshape(tl.permute(tiles, 0, 3, 1, 2, 4), [ROWS, COLUMNS])


@triton.jit
def scan_for_decode(
    queries: tl.tensor, rest: tl.tensor, turned: tl.tensor, scale: tl.tensor,
    arena: tl.tensor, blocks: tl.tensor, start: tl.tensor, begin: tl.tensor, end: tl.tensor,
    bands: tl.tensor, keys: tl.tensor, block_stride: int, parts: int,
    own: tl.tensor, WINDOW: tl.constexpr, CAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A decode's softmax over pages `begin` to `end`: as `hot._scan`, but for `turned` in `unpacked_order`.

    A tensor core takes at least 16 rows but only 8 columns, so here tokens are the rows and queries the columns.
    `own` is their position.
    """
    PAIRS: tl.constexpr = queries.shape[0]
    D: tl.constexpr = queries.shape[1]
    token, d, value_bands = tl.arange(0, PAGE)[:, None], tl.arange(0, D), bands + D // 4
    quad, column = _load_order(D // 4, PAGE)
    k_order = key_quads(bands, quad, column)
    quad, column = _load_order(PAGE // 4, D)
    v_order = value_quads(value_bands, quad, column)
    _, k_width = find_band(bands, 4 * tl.arange(0, D // 4)[:, None])
    v_width = widths_of(value_bands, D)
    k_turn, v_turn = loaded_turns(bands, D // 4), loaded_turns(value_bands, PAGE // 4)
    centres_score = tl.sum(turned.to(tl.float32) * _centres(bands, unpacked_order(d[None, :])), 1)[None, :]
    zeros = tl.full([PAGE, PAIRS], 0.0, tl.float32)
    peak, total = tl.full([PAIRS], float("-inf"), tl.float32), tl.full([D, PAIRS], 0.0, tl.float32)
    masses, stepped_masses = zeros, zeros  # summed after the loop, since warps must meet for it
    for page in tl.range(
        begin, end, num_stages=5 if D <= 128 else 3
    ):  # set here, it also loads ahead what feeds no product
        halves, words = find_hot_slab(arena, tl.load(blocks + page * parts), start, D, block_stride)
        k = _unpack_in_registers(_load_quads(words, k_order, PAGE), k_turn, k_width)
        v = _unpack_in_registers(_load_quads(words, v_order, D), v_turn, v_width)
        means = tl.broadcast_to(_load_halves(halves, D)[None, :], [PAGE, D])
        k_steps = _load_halves(halves + D, PAGE).to(tl.float32)[:, None]
        v_steps = _load_halves(halves + D + PAGE, PAGE).to(tl.float32)[:, None]

        bias = dot(means, tl.trans(queries), zeros)
        if rest is not None:
            bias = dot(means, tl.trans(rest), bias)
        scores = (dot(tl.trans(k), tl.trans(turned), zeros) * _UNIT - centres_score) * k_steps + bias
        position = token + page * PAGE
        scores = cap_and_hide(scores, own - position, WINDOW, CAP) * scale
        scores = tl.where((position >= SINKS) & (position < keys), scores, float("-inf"))
        # The values' steps go on the weights. The peak counts their exponents, so that those products suit fp16.
        exponents = (tl.maximum(v_steps, 1 / _UNIT).to(tl.int32, bitcast=True) >> 23) - 127
        higher = tl.maximum(peak, tl.max(scores + exponents.to(tl.float32), 0))
        weights, decay = tl.exp2(scores - higher[None, :]), tl.exp2(peak - higher)[None, :]
        stepped = (weights * v_steps).to(tl.float16)
        peak, masses, stepped_masses = higher, masses * decay + weights, stepped_masses * decay + stepped.to(tl.float32)
        total = dot(tl.trans(v), tl.trans(unpacked_order(tl.trans(stepped))), total * decay)
    total = total * _UNIT - tl.sum(stepped_masses, 0)[None, :] * _centres(value_bands, d[:, None])
    return peak, tl.sum(masses, 0), tl.trans(total)
