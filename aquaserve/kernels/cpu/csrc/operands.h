// What a product's right operand can be made of. Each kind is unpacked in registers.
#pragma once

#include <type_traits>

#include "simd.h"

namespace aquaserve {
namespace {

// Two bf16 numbers that are neighbours along the sum. Both operands of a bf16 dot product are made of them.
struct BFloatPair {
    uint32_t bits;
};

// A hot copy's word, or at 16 bits a pair of int16. The left operand's words are then pairs of int16, and the result's
// are int32.
template <int WIDTH>
struct Codes {
    uint32_t bits;
};

// A word of 12-bit weights: three rows of them, PANEL apart, hold four rows of pairs. pack12.py has the format.
struct Packed12 {
    uint32_t bits;
};

#if defined(__AVX512BF16__)
constexpr bool BF16_DOTS = true;
#else
constexpr bool BF16_DOTS = false;
#endif

// Whether the left operand's words are pairs of bf16.
template <class B>
constexpr bool PAIRED = std::is_same_v<B, BFloatPair> || (BF16_DOTS && std::is_same_v<B, Packed12>);

template <class B>
constexpr bool INTEGER = false;
template <int WIDTH>
constexpr bool INTEGER<Codes<WIDTH>> = true;

// A step of a product takes FIELDS of the left operand's words and STEP_ROWS of the right operand's rows.
template <class B>
constexpr int FIELDS = std::is_same_v<B, Packed12> ? (BF16_DOTS ? 4 : 8) : 1;
template <int WIDTH>
constexpr int FIELDS<Codes<WIDTH>> = 16 / WIDTH;
template <class B>
constexpr int STEP_ROWS = std::is_same_v<B, Packed12> ? 3 : 1;

template <class B>
constexpr bool PLAIN = sizeof(B) == 4 && FIELDS<B> == 1;  // it needs no unpacking

// One of the four pairs of bf16 that three words hold. W is a word, or a vector of them.
template <class W, class Read>
INLINE W unpack_pair(int pair, Read&& word) {
    constexpr uint32_t EXPONENT = 0x38003800;
    if (pair < 3) return (word(pair) & 0x87ff87ff) | EXPONENT;
    const W low = (word(0) >> 11 & 0x000f000f) | EXPONENT, middle = (word(1) >> 7 & 0x00f000f0) | low;
    return (word(2) << 1 & 0x80008000) | ((word(2) >> 3 & 0x07000700) | middle);
}

template <class B>
INLINE Vec operand(const B* b, int) {
    return load(b);
}
INLINE Vec operand(const BFloatPair* b, int) { return load_raw<Vec>(b, LANES); }
template <int WIDTH>
INLINE Vec operand(const Codes<WIDTH>* b, int field) {
    return Vec(load_raw<Words>(b, LANES) >> field * WIDTH & ((1u << WIDTH) - 1) * 0x10001);
}
INLINE Vec operand(const Packed12* b, int field) {
    auto word = [&](int row) __attribute__((always_inline)) { return load_raw<Words>(b + row * PANEL, LANES); };
    const Words pair = unpack_pair<Words>(BF16_DOTS ? field : field / 2, word);
    return Vec(BF16_DOTS ? pair : field % 2 ? pair & 0xffff0000 : pair << 16);
}

template <class B>
INLINE Vec add_product(const B*, Vec sum, Vec a, Vec b) {
#if defined(__AVX512BF16__)
    if constexpr (PAIRED<B>) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
    return sum + a * b;
}
template <int WIDTH>
INLINE Ints add_product(const Codes<WIDTH>*, Ints sum, Vec a, Vec b) {
#if defined(__AVX512VNNI__)
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif defined(__AVX2__)
#if defined(__AVX512F__)
    sum += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#else
    sum += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#endif
    asm("" : "+v"(sum));  // or the compiler reorders the sums, and runs out of registers
    return sum;
#else
    return sum + (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

}  // namespace
}  // namespace aquaserve
