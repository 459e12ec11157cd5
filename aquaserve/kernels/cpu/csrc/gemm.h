// The one matrix product, behind linear layers, attention and the record chain.
#pragma once

#include <type_traits>

#include "simd.h"

namespace aquaserve {
namespace {

constexpr int TILE_ROWS = ACCUMULATORS / 2;

// Two bf16 numbers that are neighbours along the sum. Both operands of a bf16 dot product are made of them.
struct BFloatPair { uint32_t bits; };

// A left operand, as [runs][rows][RUN] words of 32 bits. Rows that are a constant apart cost the kernel no registers.
struct Left {
    const float* data;
    int rows;
};

template <class B, int ROWS, int VECTORS>
void tile(const float* a, ptrdiff_t run_stride, int depth, const B* b, ptrdiff_t b_stride, float* c, ptrdiff_t c_stride,
          bool accumulate, ptrdiff_t ahead) {
    constexpr bool PAIRS = std::is_same_v<B, BFloatPair>;
    Vec sums[ROWS][VECTORS];
#pragma GCC unroll 64
    for (int i = 0; i < ROWS * VECTORS; ++i)
        sums[i / VECTORS][i % VECTORS] = accumulate ? load(c + i / VECTORS * c_stride + i % VECTORS * LANES) : Vec{};
    for (; depth > 0; depth -= RUN, a += run_stride) {
        for (const float *at = a, *end = a + min(depth, RUN); at < end; ++at, b += b_stride) {
            Vec right[VECTORS];
#pragma GCC unroll 8
            for (int v = 0; v < VECTORS; ++v) {
                if (v * LANES * sizeof(B) % 64 == 0) __builtin_prefetch((const char*)(b + v * LANES) + ahead, 0, 2);
                if constexpr (PAIRS) right[v] = load_raw<Vec>(b + v * LANES, LANES);
                else right[v] = load(b + v * LANES);
            }
#pragma GCC unroll 16
            for (int r = 0; r < ROWS; ++r) {
                const Vec left = splat(at[r * RUN]);
#pragma GCC unroll 8
                for (int v = 0; v < VECTORS; ++v) {
                    if constexpr (!PAIRS) sums[r][v] += left * right[v];
#if defined(__AVX512BF16__)
                    else sums[r][v] = _mm512_dpbf16_ps(sums[r][v], __m512bh(left), __m512bh(right[v]));
#endif
                }
            }
        }
    }
#pragma GCC unroll 64
    for (int i = 0; i < ROWS * VECTORS; ++i)
        put(c + i / VECTORS * c_stride + i % VECTORS * LANES, sums[i / VECTORS][i % VECTORS]);
}

template <class B, int VECTORS, int ROWS = ACCUMULATORS / VECTORS>
INLINE auto tile_of(int rows) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return tile_of<B, VECTORS, ROWS - 1>(rows);
    return &tile<B, ROWS, VECTORS>;
}

// c[a.rows][columns] = a · b[depth][columns], added to c if `accumulate`. `columns` is a multiple of PANEL.
// As it reads b, it prefetches what lies `ahead` bytes on. No result depends on what the other rows are.
template <class B>
void gemm(Left a, int depth, const B* b, ptrdiff_t b_stride, int columns, float* c, ptrdiff_t c_stride,
          bool accumulate = false, ptrdiff_t ahead = 0) {
    const bool wide = a.rows <= ACCUMULATORS / 4 && columns % (4 * LANES) == 0;  // few rows need more sums in flight
    const int tiles = ceil_div(a.rows, TILE_ROWS);
    for (int column = 0; column < columns; column += (wide ? 4 : 2) * LANES)
        for (int t = 0; t < tiles; ++t) {
            const int row = a.rows * t / tiles, rows = a.rows * (t + 1) / tiles - row;
            (wide ? tile_of<B, 4>(rows) : tile_of<B, 2>(rows))(a.data + row * RUN, ptrdiff_t(a.rows) * RUN, depth,
                b + column, b_stride, c + row * c_stride + column, c_stride, accumulate, ahead);
        }
}

}  // namespace
}  // namespace aquaserve
