// The one matrix product, behind linear layers, attention and the record chain.
#pragma once

#include "operands.h"

namespace aquaserve {
namespace {

constexpr int TILE_ROWS = 6;  // of the widest tile, which loads the least for each product

// A left operand, as [runs][rows][RUN] words of 32 bits. Rows that are a constant apart cost the kernel no registers.
struct Left {
    const float* data;
    int rows;
};

// Memory that will be read next. A product fetches it bit by bit, so that waiting and computing overlap.
struct Prefetch {
    const void* data = nullptr;
    int bytes = 0;
};

// A core's own prefetcher follows a stream within one page of 4 KiB, and one stream alone leaves the memory underused.
// This starts it on a later page, by touching that page's first quarter in the time that `fetch` takes to cross its own.
INLINE void start_later_page(const char* fetch) {
    const uintptr_t address = uintptr_t(fetch), within = address % 4096;
    __builtin_prefetch((const char*)(address - within + 2 * 4096 + within / 4), 0, 2);
}

// One call of the innermost kernel: c = a · b for as many sums as the registers hold.
struct Tile {
    const float* a;
    ptrdiff_t run_stride;
    int depth;
    const void* b;
    ptrdiff_t b_stride;
    float* c;
    ptrdiff_t c_stride;
    bool accumulate;
    const char* fetch;
    ptrdiff_t fetch_step;
};

template <class B, int ROWS, int VECTORS>
void tile(const Tile& t) {
    using Sum = std::conditional_t<INTEGER<B>, Ints, Vec>;
    constexpr int LINES = PLAIN<B> ? 1 : (VECTORS * LANES * int(sizeof(B)) * STEP_ROWS<B> + 63) / 64;
    Sum sums[ROWS][VECTORS];
#pragma GCC unroll 64
    for (int i = 0; i < ROWS * VECTORS; ++i)
        sums[i / VECTORS][i % VECTORS] =
            Sum(t.accumulate ? load(t.c + i / VECTORS * t.c_stride + i % VECTORS * LANES) : Vec{});
    const float* a = t.a;
    const B* b = (const B*)t.b;
    const char* fetch = t.fetch;
    for (int depth = t.depth; depth > 0; depth -= RUN, a += t.run_stride) {
        const float* end = a + min(depth, RUN);
        for (const float* at = a; at < end; at += FIELDS<B>, b += t.b_stride, fetch += t.fetch_step) {
#pragma GCC unroll 16
            for (int line = 0; line < LINES; ++line) __builtin_prefetch(fetch + 64 * line, 0, 2);
            if constexpr (std::is_same_v<B, Packed12> && ROWS <= 2) start_later_page(fetch);
#pragma GCC unroll 8
            for (int field = 0; field < FIELDS<B>; ++field) {
                Vec right[VECTORS];
#pragma GCC unroll 8
                for (int v = 0; v < VECTORS; ++v) right[v] = operand(b + v * LANES, field);
#pragma GCC unroll 16
                for (int r = 0; r < ROWS; ++r) {
                    const Vec left = splat_word(at + r * RUN + field);
#pragma GCC unroll 8
                    for (int v = 0; v < VECTORS; ++v) sums[r][v] = add_product(b, sums[r][v], left, right[v]);
                }
            }
        }
    }
    float* const c = t.c;
    const ptrdiff_t c_stride = t.c_stride;
#pragma GCC unroll 64
    for (int i = 0; i < ROWS * VECTORS; ++i)
        put(c + i / VECTORS * c_stride + i % VECTORS * LANES, Vec(sums[i / VECTORS][i % VECTORS]));
}

template <class B, int VECTORS, int ROWS>
INLINE auto tile_of(int rows) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return tile_of<B, VECTORS, ROWS - 1>(rows);
    return &tile<B, ROWS, VECTORS>;
}

// `gemm`, in tiles of at most this size.
template <class B, int VECTORS, int ROWS>
void tiled(Left a, int depth, const B* b, ptrdiff_t b_stride, int columns, float* c, ptrdiff_t c_stride,
           bool accumulate, Prefetch ahead) {
    const int tiles = ceil_div(a.rows, ROWS), steps = depth / FIELDS<B>;
    if (!tiles) return;
    const int step = ceil_div(ahead.bytes, max(1, columns / (VECTORS * LANES) * tiles * steps));
    const int least = a.rows / tiles, taller = a.rows % tiles;
    const char* fetch = (const char*)(ahead.bytes ? ahead.data : b);
    Tile t{nullptr, ptrdiff_t(a.rows) * RUN, depth, nullptr, b_stride, nullptr, c_stride, accumulate, fetch, step};
    for (int column = 0; column < columns; column += VECTORS * LANES)
        for (int i = 0, row = 0; i < tiles; row += least + (i++ < taller), t.fetch += step * steps) {
            t.a = a.data + row * RUN, t.b = b + column, t.c = c + row * c_stride + column;
            tile_of<B, VECTORS, ROWS>(least + (i < taller))(t);
        }
}

// c[a.rows][columns] = a · b[depth][columns], added to c if `accumulate`. `columns` is a multiple of PANEL, `depth`
// counts a's words, and `b_stride` leads from one step of b to the next.
// No row's result depends on what the other rows are.
template <class B>
void gemm(Left a, int depth, const B* b, ptrdiff_t b_stride, int columns, float* c, ptrdiff_t c_stride,
          bool accumulate = false, Prefetch ahead = {}) {
    // Few rows need a wide tile, to have enough sums in flight. Many need a tall one if b has to be unpacked.
    const bool wide = a.rows <= ACCUMULATORS / 4 || (PLAIN<B> && ACCUMULATORS / 4 == TILE_ROWS);
    (wide && columns % (4 * LANES) == 0
         ? tiled<B, 4, ACCUMULATORS / 4>
         : tiled<B, 2, ACCUMULATORS / 2>)(a, depth, b, b_stride, columns, c, c_stride, accumulate, ahead);
}

}  // namespace
}  // namespace aquaserve
