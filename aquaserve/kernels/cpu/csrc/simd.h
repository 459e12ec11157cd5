// Vectors as wide as the instruction set that this file is compiled for.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels.h"
#include "pool.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

namespace aquaserve {
namespace {

#if defined(__AVX512F__)
constexpr int LANES = 16, ACCUMULATORS = 24;
#elif defined(__AVX2__)
constexpr int LANES = 8, ACCUMULATORS = 12;
#else
constexpr int LANES = 4, ACCUMULATORS = 12;
#endif

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));

constexpr float TO_INTEGER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

struct Half {
    uint16_t bits;
};
struct BFloat {
    uint16_t bits;
};

// Calls f with a value of the type that `dtype` names.
template <class F>
INLINE void with_type(Dtype dtype, F&& f) {
    dtype == Dtype::Float32 ? f(float{}) : dtype == Dtype::Float16 ? f(Half{}) : f(BFloat{});
}

template <class T>
INLINE T min(T a, T b) {
    return a < b ? a : b;
}
template <class T>
INLINE T max(T a, T b) {
    return a > b ? a : b;
}
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }

// For a word that is not always a float, so that no arithmetic may touch it.
INLINE Vec splat_word(const float* from) {
    uint32_t word;
    std::memcpy(&word, from, sizeof word);
    return Vec(Words{} + word);
}

INLINE Ints lane_numbers() {
    Ints numbers;
    for (int i = 0; i < LANES; ++i) numbers[i] = i;
    return numbers;
}

// Loads and stores may cover only the first n lanes. The others load as 0.
template <class V>
INLINE V load_raw(const void* from, int n) {
    V v{};
    std::memcpy(&v, from, n * (sizeof(V) / LANES));
    return v;
}

INLINE Words widen(Shorts bits) {
#if defined(__AVX512F__)
    return Words(_mm512_cvtepu16_epi32(__m256i(bits)));
#elif defined(__AVX2__)
    return Words(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
    return __builtin_convertvector(bits, Words);
#endif
}

INLINE Vec load(const float* from, int n = LANES) { return load_raw<Vec>(from, n); }
INLINE Vec load(const BFloat* from, int n = LANES) { return Vec(widen(load_raw<Shorts>(from, n)) << 16); }
INLINE Vec load(const Half* from, int n = LANES) {
    const Shorts bits = load_raw<Shorts>(from, n);
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(__m256i(bits));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(bits));
#else
    const Words all = widen(bits), size = all & 0x7fff;
    const Words rebiased = Words(Vec(size << 13) * 0x1p112f);
    return Vec(rebiased | (Words(size >= 0x7c00) & 0x7f800000) | (all & 0x8000) << 16);
#endif
}

INLINE Vec load_int32(const float* from) { return __builtin_convertvector(Ints(load(from)), Vec); }

// Narrowing rounds to the nearest, ties to even, as torch does.
INLINE void put(float* to, Vec v, int n = LANES) { std::memcpy(to, &v, 4 * n); }
INLINE void put(BFloat* to, Vec v, int n = LANES) {
    const Words all = Words(v), rounded = (all + 0x7fff + (all >> 16 & 1)) >> 16;
    const Shorts bits = __builtin_convertvector(v == v ? rounded : Words{} + 0x7fc0, Shorts);
    std::memcpy(to, &bits, 2 * n);
}
INLINE void put(Half* to, Vec v, int n = LANES) {
#if defined(__AVX512F__)
    const auto bits = _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    const auto bits = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
    // Adding 2¹³ times a number's power of two leaves the number in the sum's low bits, counted in fp16's last place.
    const Vec size = min(Vec(Words(v) & 0x7fffffff), splat(65536.f));
    const Words power = Words(max(size, splat(0x1p-14f))) & 0x7f800000, lift = power + (13 << 23);
    const Words rounded = (Words(size + Vec(lift)) - lift) + ((power - (113 << 23)) >> 13);
    const Shorts bits =
        __builtin_convertvector((v == v ? rounded : Words{} + 0x7e00) | (Words(v) >> 16 & 0x8000), Shorts);
#endif
    std::memcpy(to, &bits, 2 * n);
}

template <class T>
INLINE float load_one(const T* from) {
    return load(from, 1)[0];
}

// Calls f(first, lanes) for each vector of `count` numbers. All but the last call compile with a constant `lanes`.
template <class F>
INLINE void for_vectors(int count, F&& f) {
    int i = 0;
    for (; i + LANES <= count; i += LANES) f(i, LANES);
    if (i < count) f(i, count - i);
}

// Calls f(row) for each row, on several threads if the rows hold enough numbers to pay for waking them.
template <class F>
void for_rows(int rows, int width, F&& f) {
    const int each = max(1, 16384 / max(width, 1));
    parallel(ceil_div(rows, each), [&](int task) {
        for (int row = task * each; row < min(rows, (task + 1) * each); ++row) f(row);
    });
}

INLINE float sum_of(Vec v) {
#if defined(__AVX512F__)
    return _mm512_reduce_add_ps(v);
#else
    for (int half = LANES / 2; half; half /= 2)
        for (int i = 0; i < half; ++i) v[i] += v[i + half];
    return v[0];
#endif
}

INLINE float max_of(Vec v) {
#if defined(__AVX512F__)
    return _mm512_reduce_max_ps(v);
#else
    for (int half = LANES / 2; half; half /= 2)
        for (int i = 0; i < half; ++i) v[i] = max(v[i], v[i + half]);
    return v[0];
#endif
}

// The given lanes of a followed by b.
INLINE Vec pick(Vec a, Vec b, Ints lanes) {
#if defined(__clang__)
    Vec picked;
    for (int i = 0; i < LANES; ++i) picked[i] = (lanes[i] < LANES ? a : b)[lanes[i] % LANES];
    return picked;
#else
    return __builtin_shuffle(a, b, lanes);
#endif
}

// Interleaving the first half of the rows with the second, log₂(LANES) times, transposes them.
INLINE void transpose(Vec (&rows)[LANES]) {
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        Vec next[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; ++i) {
            const Ints lanes = i % 2 * LANES / 2 + (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES;
            next[i] = pick(rows[i / 2], rows[i / 2 + LANES / 2], lanes);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; ++i) rows[i] = next[i];
    }
}

INLINE float sum_of_squares(const float* x, int count) {
    Vec sum{};
    for_vectors(count, [&](int i, int n) { sum += load(x + i, n) * load(x + i, n); });
    return sum_of(sum);
}

// Good to 2 parts in 10⁷ near 0. Below −60 it gives 0, so that no later product is denormal, which is slow.
INLINE Vec exp(Vec x) {
    const Vec clamped = x > 88.f ? splat(88.f) : x, shifted = clamped * 1.44269504f + TO_INTEGER;
    const Vec r = clamped - (shifted - TO_INTEGER) * 0.69314718f;
    const Vec series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < -60.f ? Vec{} : series * Vec((Words(shifted) + 127) << 23);
}

// 2 to the x, for x up to 0, to 4 parts in 10⁶. It gives 2⁻⁸⁰ at the least.
INLINE Vec rough_exp2(Vec x) {
    const Vec clamped = max(splat(-80.f), x), shifted = clamped + TO_INTEGER, r = clamped - (shifted - TO_INTEGER);
    const Vec series = 1 + r * (0.69312419f + r * (0.24024099f + r * (0.05590646f + r * 0.00958286f)));
    return Vec(Words(series) + (Words(shifted) << 23));
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }
INLINE Vec silu(Vec x) { return x / (1 + exp(-x)); }
INLINE Vec soft_cap(Vec x, float cap) { return cap - 2 * cap / (1 + exp(x * (2 / cap))); }

// layout.Activation has the formulas.
INLINE Vec activate(Vec x, Vec g, Activation activation) {
    if (activation == Activation::Silu) return x * silu(g);
    if (activation == Activation::Gelu) return x * g * sigmoid(g * (1.59576912f + 0.07135482f * g * g));
    if (activation == Activation::Sigmoid) return x * sigmoid(g);
    g = min(splat(7.f), g);
    return (min(splat(7.f), max(splat(-7.f), x)) + 1) * g * sigmoid(1.702f * g);
}

}  // namespace
}  // namespace aquaserve
