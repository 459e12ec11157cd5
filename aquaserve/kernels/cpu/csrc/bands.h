// The bands of codes in a hot slab: packing them, and multiplying rows of int16 by them. layout.HotCode has the layout.
#pragma once

#include "gemm.h"

namespace aquaserve {
namespace {

constexpr int BAND_WORDS = BAND * PAGE / 32;  // for each bit of a band's width
constexpr int UNPACK_ROWS = 2 * TILE_ROWS;    // more rows than this share the cost of unpacking the codes to memory

// One head's keys, or its values.
struct Bands {
    uint32_t* words;
    const int32_t* widths;
    int count;

    // Calls f(its first component, its width, its words) for each band.
    template <class F>
    INLINE void each(F&& f) const {
        uint32_t* at = words;
        for (int band = 0; band < count; at += widths[band++] * BAND_WORDS) f(band * BAND, widths[band], at);
    }
    INLINE uint32_t* end() const {
        uint32_t* at = words;
        for (int band = 0; band < count; ++band) at += widths[band] * BAND_WORDS;
        return at;
    }
};

// Calls f with the words as Codes of this width.
template <class F>
INLINE void with_codes(int width, const uint32_t* words, F&& f) {
    width == 2 ? f((const Codes<2>*)words) : width == 4 ? f((const Codes<4>*)words) : f((const Codes<8>*)words);
}

// The code of a number is this much above it, in steps.
INLINE float centre_of(int width) { return ((1 << width) - 1) / 2.f; }

// Packs z[depth][columns], which is in steps and whose rows are `stride` apart.
INLINE void pack_codes(const float* z, int stride, int depth, int columns, int width, uint32_t* words) {
    const int n = 32 / width;
    for (int row = 0; row < depth; row += n, words += columns)
        for (int c = 0; c < columns; c += LANES) {
            Words word{};
            for (int i = 0; i < n; ++i) {
                const Vec lifted = load(z + (row + i) * stride + c) + float(1 << (width - 1));
                const Vec clamped = min(max(lifted, Vec{}), splat((1 << width) - 1));  // NaN becomes 0
                word |= Words(__builtin_convertvector(clamped, Ints)) << (i % 2 * 16 + i / 2 * width);
            }
            std::memcpy(words + c, &word, sizeof word);
        }
}

// Unpacks codes [depth][columns] to rows of int16 pairs, which are `stride` apart.
template <class B>
INLINE void unpack_codes(const B* b, int depth, int columns, float* to, int stride) {
    for (int k = 0; k < depth / 2; k += FIELDS<B>, b += columns)
        for (int i = 0; i < columns; i += LANES)
#pragma GCC unroll 8
            for (int field = 0; field < FIELDS<B>; ++field) put(to + (k + field) * stride + i, operand(b + i, field));
}

// The next page's words are at `next`, and are fetched meanwhile.
INLINE Prefetch ahead_of(const Bands& bands, const uint32_t* next, const uint32_t* from, const uint32_t* to) {
    return {next + (from - bands.words), next == bands.words ? 0 : int(to - from) * 4};
}

// queries[rows][D], of int16, times the keys' codes, as int32 in c[rows][RUN].
INLINE void times_keys(const float* queries, int rows, const Bands& keys, float* c, const uint32_t* next,
                       float* spare) {
    if (rows > UNPACK_ROWS) {
        keys.each([&](int first, int width, const uint32_t* words) {
            with_codes(width, words, [&](auto* b) { unpack_codes(b, BAND, PAGE, spare + first / 2 * PAGE, PAGE); });
        });
        return gemm({queries, rows}, keys.count * BAND / 2, (const Codes<16>*)spare, PAGE, PAGE, c, RUN, false,
                    ahead_of(keys, next, keys.words, keys.end()));
    }
    const uint32_t* words = keys.words;
    for (int band = 0, last; band < keys.count; band = last) {  // neighbours of one width are one product
        const int width = keys.widths[band];
        for (last = band + 1; last < keys.count && keys.widths[last] == width;) ++last;
        const uint32_t* end = words + (last - band) * width * BAND_WORDS;
        with_codes(width, words, [&](auto* b) {
            gemm({queries + band * BAND / 2, rows}, (last - band) * BAND / 2, b, PAGE, PAGE, c, RUN, band > 0,
                 ahead_of(keys, next, words, end));
        });
        words = end;
    }
}

// A band of values is too narrow to keep enough of gemm's sums in flight, so few rows spread theirs over chains.
template <int ROWS, class B>
void weigh_band(const float* weights, int rows, const B* b, float* c, const void* next) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return weigh_band<ROWS - 1>(weights, rows, b, c, next);
    constexpr int VECTORS = BAND / LANES, CHAINS = ROWS * VECTORS >= 8 ? 1 : ROWS * VECTORS >= 4 ? 2 : 4, UNROLL = 8;
    Ints sums[CHAINS][ROWS][VECTORS] = {};
    for (int first = 0; first < PAGE / 2; first += UNROLL) {
#pragma GCC unroll 8
        for (int k = 0; k < UNROLL; ++k) {
            const int at = (first / FIELDS<B> + k / FIELDS<B>)*BAND;
            if (k % FIELDS<B> == 0) __builtin_prefetch((const B*)next + at, 0, 2);
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; ++v) {
                const Vec right = operand(b + at + v * LANES, k % FIELDS<B>);
#pragma GCC unroll 8
                for (int r = 0; r < ROWS; ++r) {
                    Ints& sum = sums[k % CHAINS][r][v];
                    sum = add_product(b, sum, splat_word(weights + r * RUN + first + k), right);
                }
            }
        }
    }
#pragma GCC unroll 8
    for (int i = 0; i < ROWS * VECTORS; ++i) {
        Ints total{};
#pragma GCC unroll 4
        for (int chain = 0; chain < CHAINS; ++chain) total += sums[chain][i / VECTORS][i % VECTORS];
        put(c + i / VECTORS * MAX_HEAD + i % VECTORS * LANES, Vec(total));
    }
}

// weights[rows][PAGE], of int16, times the values' codes, as int32 in c[rows][MAX_HEAD].
INLINE void times_values(const float* weights, int rows, const Bands& values, float* c, const uint32_t* next,
                         float* spare) {
    constexpr int MOST = LANES / 2;  // rows whose sums the registers hold
    const int size = values.count * BAND;
    values.each([&](int first, int width, const uint32_t* words) {
        with_codes(width, words, [&](auto* b) {
            if (rows > UNPACK_ROWS) return unpack_codes(b, PAGE, BAND, spare + first, size);
            for (int r = 0; r < rows; r += MOST)
                weigh_band<MOST>(weights + r * RUN, rows - r, b, c + r * MAX_HEAD + first,
                                 next + (words - values.words));
        });
    });
    if (rows > UNPACK_ROWS)
        gemm({weights, rows}, PAGE / 2, (const Codes<16>*)spare, size, size, c, MAX_HEAD, false,
             ahead_of(values, next, values.words, values.end()));
}

}  // namespace
}  // namespace aquaserve
