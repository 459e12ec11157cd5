// The one matrix product, behind linear layers, attention and the record chain.
#pragma once

#include <type_traits>

#include "simd.h"

namespace aquaserve {
namespace {

constexpr int TILE_ROWS = ACCUMULATORS / 2;

// Two bf16 numbers that are neighbours along the sum. Both operands of a bf16 dot product are made of them.
struct BFloatPair {
    uint32_t bits;
};

// A left operand, as [runs][rows][RUN] words of 32 bits. Rows that are a constant apart cost the kernel no registers.
struct Left {
    const float* data;
    int rows;
};

// A hot copy's word. The left operand's words are then pairs of int16, and the result's are int32.
template <int WIDTH>
struct Codes {
    uint32_t bits;
};

// How many of the left operand's words go with one B.
template <class B>
constexpr int FIELDS = 1;
template <int WIDTH>
constexpr int FIELDS<Codes<WIDTH>> = 16 / WIDTH;

template <class B>
INLINE Vec operand(const B* b, int) {
    return load(b);
}
INLINE Vec operand(const BFloatPair* b, int) { return load_raw<Vec>(b, LANES); }
template <int WIDTH>
INLINE Vec operand(const Codes<WIDTH>* b, int field) {
    return Vec(load_raw<Words>(b, LANES) >> field * WIDTH & ((1 << WIDTH) - 1) * 0x10001);
}

template <class B>
INLINE Vec add_product(const B*, Vec sum, Vec a, Vec b) {
    return sum + a * b;
}
#if defined(__AVX512BF16__)
INLINE Vec add_product(const BFloatPair*, Vec sum, Vec a, Vec b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#endif
template <int WIDTH>
INLINE Ints add_product(const Codes<WIDTH>*, Ints sum, Vec a, Vec b) {
#if defined(__AVX512VNNI__)
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif defined(__AVX512F__)
    return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
    return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
    return sum + (Ints(Words(a) << 16) >> 16) * (Ints(b) & 0xffff) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

template <class B, int ROWS, int VECTORS>
void tile(const float* a, ptrdiff_t run_stride, int depth, const B* b, ptrdiff_t b_stride, float* c, ptrdiff_t c_stride,
          bool accumulate, ptrdiff_t ahead) {
    using Sum = std::conditional_t<FIELDS<B> == 1, Vec, Ints>;
    Sum sums[ROWS][VECTORS];
#pragma GCC unroll 64
    for (int i = 0; i < ROWS * VECTORS; ++i)
        sums[i / VECTORS][i % VECTORS] =
            Sum(accumulate ? load(c + i / VECTORS * c_stride + i % VECTORS * LANES) : Vec{});
    for (; depth > 0; depth -= RUN, a += run_stride) {
        for (const float *at = a, *end = a + min(depth, RUN); at < end; at += FIELDS<B>, b += b_stride) {
#pragma GCC unroll 8
            for (int line = 0; line < int(VECTORS * LANES * sizeof(B)); line += 64)
                __builtin_prefetch((const char*)b + ahead + line, 0, 2);
#pragma GCC unroll 8
            for (int field = 0; field < FIELDS<B>; ++field) {
                Vec right[VECTORS];
#pragma GCC unroll 8
                for (int v = 0; v < VECTORS; ++v) right[v] = operand(b + v * LANES, field);
#pragma GCC unroll 16
                for (int r = 0; r < ROWS; ++r) {
                    uint32_t word;  // not always a float, so no arithmetic may touch it
                    std::memcpy(&word, at + r * RUN + field, sizeof word);
                    const Vec left = Vec(Words{} + word);
#pragma GCC unroll 8
                    for (int v = 0; v < VECTORS; ++v) sums[r][v] = add_product(b, sums[r][v], left, right[v]);
                }
            }
        }
    }
#pragma GCC unroll 64
    for (int i = 0; i < ROWS * VECTORS; ++i)
        put(c + i / VECTORS * c_stride + i % VECTORS * LANES, Vec(sums[i / VECTORS][i % VECTORS]));
}

template <class B, int VECTORS, int ROWS = ACCUMULATORS / VECTORS>
INLINE auto tile_of(int rows) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return tile_of<B, VECTORS, ROWS - 1>(rows);
    return &tile<B, ROWS, VECTORS>;
}

// c[a.rows][columns] = a · b[depth][columns], added to c if `accumulate`. `columns` is a multiple of PANEL,
// and `depth` counts a's words. As it reads b, it prefetches what lies `ahead` bytes on.
// No row's result depends on what the other rows are.
template <class B>
void gemm(Left a, int depth, const B* b, ptrdiff_t b_stride, int columns, float* c, ptrdiff_t c_stride,
          bool accumulate = false, ptrdiff_t ahead = 0) {
    const bool wide = a.rows <= ACCUMULATORS / 4 && columns % (4 * LANES) == 0;  // few rows need more sums in flight
    const int tiles = ceil_div(a.rows, TILE_ROWS);
    for (int column = 0; column < columns; column += (wide ? 4 : 2) * LANES)
        for (int t = 0; t < tiles; ++t) {
            const int row = a.rows * t / tiles, rows = a.rows * (t + 1) / tiles - row;
            (wide ? tile_of<B, 4>(rows) : tile_of<B, 2>(rows))(a.data + row * RUN, ptrdiff_t(a.rows) * RUN, depth,
                                                               b + column, b_stride, c + row * c_stride + column,
                                                               c_stride, accumulate, ahead);
        }
}

}  // namespace
}  // namespace aquaserve
