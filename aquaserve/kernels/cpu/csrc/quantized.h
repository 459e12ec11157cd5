// Rows times quantized weights, as integer dot products.
//
// Inputs are rounded a block at a time, each block with its own unit: to int8 for weights of 4 bits, and to int16 for
// those of 8, whose products with int8 would overflow AVX2's sums. Codes stay unsigned, and each sum starts from what
// makes up for that.
//
// A left operand is [tiles of TILE_ROWS rows][blocks], and a block is [rows] headers and then [chunks][rows][words].
#pragma once

#include "gemm.h"

namespace aquaserve {
namespace {

struct Quantized {};  // stands for the weights' type, which a matrix's grid then says

constexpr int CHUNK = 16;           // inputs
constexpr int NARROW_BLOCK = 32;    // the most inputs whose products with 4-bit codes fit a pair of int16
constexpr int STREAM_AHEAD = 4096;  // bytes
constexpr int WIDE = 2 * PANEL;     // columns of the sums that a task works in
enum Header { START, UNIT, TOTAL, HEADER_WORDS = 4 };  // the sum's first value, the inputs' unit, and their sum

// The values of FP4's codes, doubled, plus 12.
constexpr uint8_t FP4_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

using Bytes = int8_t __attribute__((vector_size(LANES)));
using ShortPairs = uint16_t __attribute__((vector_size(4 * LANES)));

INLINE int padded_columns(const Matrix& m) { return round_up(m.columns, NARROW_BLOCK); }
INLINE int block_inputs(const Matrix& m) { return m.grid == Grid::Int8 ? m.group : min(m.group, NARROW_BLOCK); }
constexpr int chunk_words(Grid grid) { return grid == Grid::Int8 ? CHUNK / 2 : CHUNK / 4; }
INLINE int group_header_bytes(const Matrix& m) { return (1 + m.has_zeros) * PANEL * int(sizeof(Half)); }

INLINE int row_words(const Matrix& m) {
    return padded_columns(m) / CHUNK * chunk_words(m.grid) + padded_columns(m) / block_inputs(m) * HEADER_WORDS;
}

// Combines all the lanes, and gives the result in each.
template <class F>
INLINE Ints across(Ints v, F&& combine) {
#pragma GCC unroll 4
    for (int half = LANES / 2; half; half /= 2) v = combine(v, Ints(pick(Vec(v), Vec(v), lane_numbers() ^ half)));
    return v;
}

// Writes row `row` of a tile that has `rows`. A NaN makes its block's unit NaN.
template <bool NARROW>
void round_row(const float* x, const Matrix& m, float* tile, int rows, int row) {
    constexpr int WORDS = NARROW ? CHUNK / 4 : CHUNK / 2;
    constexpr float MOST = NARROW ? 127 : 32767;
    const int block = block_inputs(m), centre = m.grid == Grid::Int8 ? 128 : m.grid == Grid::Int4 ? 8 : 12;
    const Ints weight = NARROW ? (lane_numbers() >> 1 & 1) * 0xffff + 1 : Ints{} + 1;  // a word's halves sum apart
    for (const float* end = x + padded_columns(m); x < end;) {
        Ints largest{}, sum{};
        for (int i = 0; i < block; i += LANES) largest = max(largest, Ints(load(x + i)) & 0x7fffffff);
        const Vec top = Vec(across(largest, max<Ints>)) + 1e-30f, inverse = MOST / top;
        float* header = tile + row * HEADER_WORDS;
        tile += rows * HEADER_WORDS;
        for (int chunk = 0; chunk < block; chunk += CHUNK, x += CHUNK, tile += rows * WORDS)
            for (int i = 0; i < CHUNK; i += LANES) {
                const Ints rounded = Ints(Words(load(x + i) * inverse + TO_INTEGER) - Words(splat(TO_INTEGER)));
                const auto narrowed = __builtin_convertvector(rounded, std::conditional_t<NARROW, Bytes, Shorts>);
                std::memcpy(tile + row * WORDS + i * WORDS / CHUNK, &narrowed, sizeof narrowed);
                sum += rounded * weight;
            }
        const int both = across(sum, [](Ints a, Ints b) { return a + b; })[0];
        const int low = NARROW ? int16_t(both) : both, high = (both - low) >> 16;
        uint32_t start = -centre * (low + high);
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
        if (NARROW) start = uint16_t(-centre * low) | uint32_t(-centre * high) << 16;
#endif
        std::memcpy(header + START, &start, sizeof start);
        header[UNIT] = top[0] / MOST, header[TOTAL] = header[UNIT] * (low + high);
    }
}

// AVX2 has no register to spare for the mask.
template <uint32_t MASK>
INLINE Words masked(Words word) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    static constexpr Words mask = {MASK, MASK, MASK, MASK, MASK, MASK, MASK, MASK};
    asm("vpand %1, %0, %0" : "+x"(word) : "m"(mask));
    return word;
#else
    return word & MASK;
#endif
}

// The codes that meet one word of inputs: pairs of int16, or four bytes.
template <Grid GRID>
INLINE Words unpack(const char* from, int field) {
    const Words word = load_raw<Words>(from, LANES);
    if constexpr (GRID == Grid::Int8) return field ? Words(ShortPairs(word) >> 8) : masked<0x00ff00ff>(word);
    Words codes = masked<0x0f0f0f0f>(word >> 4 * field);
    if constexpr (GRID == Grid::Fp4) {
#if defined(__AVX512F__)
        codes = Words(
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)FP4_LEVELS)), __m512i(codes)));
#elif defined(__AVX2__)
        codes = Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)FP4_LEVELS)),
                                          __m256i(codes)));
#else
        for (int i = 0; i < 4 * LANES; ++i) ((uint8_t*)&codes)[i] = FP4_LEVELS[((uint8_t*)&codes)[i]];
#endif
    }
    return codes;
}

// Adds the products of one word of codes with one of inputs: two int16, or four bytes of which the codes are unsigned.
// Without VNNI, x86 sums bytes as a pair of int16. Left to itself, the compiler would run out of registers.
template <Grid GRID>
INLINE Ints add_word(Ints sum, Words codes, Ints inputs) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    Ints product;
    if (GRID == Grid::Int8)
        asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(codes), "x"(inputs));
    else
        asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(codes), "x"(inputs));
    return sum;
#else
    if (GRID == Grid::Int8) return add_product((const Codes<16>*)nullptr, sum, Vec(inputs), Vec(codes));
#if defined(__AVX512VNNI__)
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(inputs)));
#elif defined(__AVX512F__)
    sum = Ints(ShortPairs(sum) + ShortPairs(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs))));
    asm("" : "+v"(sum));
    return sum;
#else
    for (int byte = 0; byte < 4; ++byte)
        sum += Ints(codes >> 8 * byte & 255) * (Ints(Words(inputs) << (24 - 8 * byte)) >> 24);
    return sum;
#endif
#endif
}

// The int32 that `add_word` has summed of bytes.
INLINE Ints whole(Ints sum) {
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
    return add_product((const Codes<16>*)nullptr, Ints{}, Vec(sum), Vec(Ints{} + 0x10001));
#else
    return sum;
#endif
}

// One call of the innermost kernel: a tile of rows times some of a panel's columns.
struct IntegerTile {
    const float* a;
    const char* panel;
    int column;
    float* sums;
    const char* fetch;
    int fetch_step;  // bytes for each chunk
};

template <Grid GRID, int ROWS, int VECTORS>
void integer_tile(const Matrix& m, const IntegerTile& t) {
    constexpr int WORDS = chunk_words(GRID);
    const int chunks = block_inputs(m) / CHUNK, blocks = m.group / block_inputs(m),
              header_bytes = group_header_bytes(m);
    if (chunks < 1 || blocks < 1) __builtin_unreachable();
    const bool has_zeros = m.has_zeros;
    const int fetch_step = t.fetch_step;
    const float* a = t.a;
    const char* fetch = t.fetch;
    float* const c = t.sums + t.column;
    for (int i = 0; i < ROWS * VECTORS; ++i) put(c + i / VECTORS * WIDE + i % VECTORS * LANES, Vec{});
    for (const char *b = t.panel + 4 * t.column, *end = b + m.panel_bytes; b < end;) {
        const Half* scales = (const Half*)b - t.column;
        b += header_bytes;
        for (int block = 0; block < blocks; ++block) {
            asm volatile("" ::: "memory");  // the sums in fp32 stay in memory, or they would be spilled as well
            const float* headers = a;
            Ints sums[ROWS][VECTORS];
#pragma GCC unroll 64
            for (int i = 0; i < ROWS * VECTORS; ++i)
                sums[i / VECTORS][i % VECTORS] = Ints(splat_word(a + i / VECTORS * HEADER_WORDS + START));
            a += ROWS * HEADER_WORDS;
            for (int chunk = 0; chunk < chunks;
                 ++chunk, a += ROWS * WORDS, b += WORDS / 2 * 4 * PANEL, fetch += fetch_step) {
#pragma GCC unroll 16
                for (int line = 0; line < (ROWS <= 2 ? WORDS + 1 : WORDS / 2 + 1); ++line)
                    __builtin_prefetch(fetch + 64 * line, 0, 2);
                if constexpr (ROWS <= 2) start_later_page(fetch);
#pragma GCC unroll 8
                for (int word = 0; word < WORDS; ++word) {
                    Words codes[VECTORS];
#pragma GCC unroll 8
                    for (int v = 0; v < VECTORS; ++v)
                        codes[v] = unpack<GRID>(b + 4 * (word / 2 * PANEL + v * LANES), word % 2);
#pragma GCC unroll 8
                    for (int r = 0; r < ROWS; ++r) {
                        const Vec inputs = splat_word(a + r * WORDS + word);
#pragma GCC unroll 8
                        for (int v = 0; v < VECTORS; ++v)
                            sums[r][v] = add_word<GRID>(sums[r][v], codes[v], Ints(inputs));
                    }
                }
            }
#pragma GCC unroll 8
            for (int v = 0; v < VECTORS; ++v) {
                const Vec scale = load(scales + v * LANES);
#pragma GCC unroll 8
                for (int r = 0; r < ROWS; ++r) {
                    const Vec y = __builtin_convertvector(GRID == Grid::Int8 ? sums[r][v] : whole(sums[r][v]), Vec);
                    float* to = c + r * WIDE + v * LANES;
                    put(to, load(to) + y * headers[r * HEADER_WORDS + UNIT] * scale);
                }
            }
            for (int v = 0; has_zeros && v < VECTORS; ++v) {
                const Vec zero = load(scales + PANEL + v * LANES) * load(scales + v * LANES);
                for (int r = 0; r < ROWS; ++r) {
                    float* to = c + r * WIDE + v * LANES;
                    put(to, load(to) - zero * headers[r * HEADER_WORDS + TOTAL]);
                }
            }
        }
    }
}

// A tile of few rows takes more columns, so that it has enough sums in flight and passes through a panel once.
constexpr int tile_vectors(int rows) { return rows <= 2 ? (PANEL / LANES < 4 ? PANEL / LANES : 4) : 2; }

template <Grid GRID, int ROWS = TILE_ROWS>
INLINE auto integer_tile_of(int rows) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return integer_tile_of<GRID, ROWS - 1>(rows);
    return &integer_tile<GRID, ROWS, tile_vectors(ROWS)>;
}

// sums[a.rows][PANEL of WIDE] = a times one panel, before the outputs' own scales.
void times_quantized(Left a, const Matrix& m, const char* panel, float* sums) {
    const int tiles = ceil_div(a.rows, TILE_ROWS), bytes = int(m.panel_bytes), chunks = padded_columns(m) / CHUNK;
    const int passes = tiles * PANEL / (LANES * tile_vectors(a.rows)), step = ceil_div(bytes, passes * chunks);
    IntegerTile t{a.data, panel, 0, sums, panel + (passes == 1 ? STREAM_AHEAD : bytes), step};
    for (int left = a.rows; left > 0; left -= TILE_ROWS, t.a += TILE_ROWS * row_words(m), t.sums += TILE_ROWS * WIDE) {
        const int rows = min(left, TILE_ROWS);
        const auto kernel = m.grid == Grid::Int8   ? integer_tile_of<Grid::Int8>(rows)
                            : m.grid == Grid::Int4 ? integer_tile_of<Grid::Int4>(rows)
                                                   : integer_tile_of<Grid::Fp4>(rows);
        for (t.column = 0; t.column < PANEL; t.column += LANES * tile_vectors(rows), t.fetch += step * chunks)
            kernel(m, t);
    }
}

// The weights of one output of an int8 matrix, times `scale`.
void read_quantized(const Matrix& m, int output, float scale, float* to) {
    const int column = output % PANEL, group_bytes = group_header_bytes(m) + m.group * PANEL;
    for (int first = 0; first < m.columns; first += m.group) {
        const char* group = m.data + output / PANEL * m.panel_bytes + first / m.group * group_bytes;
        const float unit = load_one((const Half*)group + column) * m.scales[output] * scale;
        const float zero = 128 + (m.has_zeros ? load_one((const Half*)group + PANEL + column) : 0);
        const auto* words = (const uint32_t*)(group + group_header_bytes(m)) + column;
        for (int i = 0; i < min(m.group, m.columns - first); ++i)
            to[first + i] = ((words[i / 4 * PANEL] >> (i % 2 * 16 + i / 2 % 2 * 8) & 255) - zero) * unit;
    }
}

}  // namespace
}  // namespace aquaserve
