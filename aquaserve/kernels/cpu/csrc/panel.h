// Rows times a panel or two of a layer's weights.
#pragma once

#include "quantized.h"

namespace aquaserve {
namespace {

constexpr int FEW_ROWS = ACCUMULATORS / 3;  // they leave the registers that unpacking needs
constexpr int SLICE = 64;                   // unpacked rows of two panels, which stay in the L1 cache
constexpr float PLACEHOLDER = 0x1p-15f;     // what a 12-bit matrix holds in place of an escaped weight

// Calls f with a value of the type that the matrix is made of.
template <class F>
INLINE void with_weights(const Matrix& m, F&& f) {
    if (m.grid != Grid::None) return f(Quantized{});
    if (m.scales) return f(Packed12{});
    with_type(m.dtype, [&](auto type) {
        f(std::conditional_t < BF16_DOTS && std::is_same_v<decltype(type), BFloat>, BFloatPair, decltype(type) > {});
    });
}

// In words of the left operand.
template <class B>
INLINE int depth_of(const Matrix& m) {
    return int(m.panel_bytes / (STEP_ROWS<B> * PANEL * sizeof(B))) * FIELDS<B>;
}
template <>
INLINE int depth_of<Quantized>(const Matrix& m) {
    return row_words(m);
}

// Bound by memory, so the weights are unpacked in registers, as they stream by.
template <class B>
void times_few(Left a, int depth, const B* b, int bytes, float* sums) {
    auto* product = tiled<B, 2, FEW_ROWS>;
    if constexpr (4 * LANES <= PANEL)
        if (a.rows <= FEW_ROWS / 2) product = tiled<B, 4, FEW_ROWS / 2>;
    const bool one_pass = a.rows * PANEL <= 2 * FEW_ROWS * LANES;
    const Prefetch ahead{(const char*)b + (one_pass ? STREAM_AHEAD : bytes), bytes};
    product(a, depth, b, STEP_ROWS<B> * PANEL, PANEL, sums, WIDE, false, ahead);
}

// Bound by arithmetic, so the weights are unpacked once for all the rows, a slice at a time.
template <class B>
void times_many(Left a, int depth, const B* b, int bytes, int panels, float* sums) {
    using Plain = std::conditional_t<PAIRED<B>, BFloatPair, float>;
    alignas(64) float slice[SLICE][WIDE];
    const int share = ceil_div(panels * bytes, ceil_div(depth, SLICE));
    const char* next = (const char*)b + panels * bytes;
    for (int first = 0; first < depth; first += SLICE, next += share) {
        const int count = min(SLICE, depth - first);
        for (int p = 0; p < panels; ++p) {
            const B* from = (const B*)((const char*)b + p * bytes) + first / FIELDS<B> * STEP_ROWS<B> * PANEL;
            for (int row = 0; row < count; row += FIELDS<B>, from += STEP_ROWS<B> * PANEL)
                for (int i = 0; i < PANEL; i += LANES) {
                    Vec fields[FIELDS<B>];
#pragma GCC unroll 8
                    for (int f = 0; f < FIELDS<B>; ++f) fields[f] = operand(from + i, f);
#pragma GCC unroll 8
                    for (int f = 0; f < FIELDS<B>; ++f) put(slice[row + f] + p * PANEL + i, fields[f]);
                }
        }
        const Left part{a.data + ptrdiff_t(first / RUN) * a.rows * RUN + first % RUN, a.rows};
        gemm(part, count, (const Plain*)slice, WIDE, panels * PANEL, sums, WIDE, first, {next, share});
    }
}

template <class B>
INLINE float input_of(Left a, int row, int input) {
    const int word = input >> PAIRED<B>;
    const float* at = a.data + (ptrdiff_t(word / RUN) * a.rows + row) * RUN + word % RUN;
    return PAIRED<B> ? load_one((const BFloat*)at + input % 2) : *at;
}

// sums[a.rows][WIDE] = a times `panels` panels from the `first`, before any scales and biases.
template <class B>
void times_panels(Left a, const Matrix& m, ptrdiff_t first, int panels, float (*sums)[WIDE]) {
    const int depth = depth_of<B>(m), bytes = int(m.panel_bytes);
    const char* data = m.data + first * bytes;
    if (m.scales) {
        __builtin_prefetch(m.escapes + m.escape_starts[first] + 8);
        for (int i = 0; i < WIDE; i += 16) __builtin_prefetch(m.scales + first * PANEL + i);
    }
    if (a.rows > FEW_ROWS)
        times_many(a, depth, (const B*)data, bytes, panels, sums[0]);
    else
        for (int p = 0; p < panels; ++p) times_few(a, depth, (const B*)(data + p * bytes), bytes, sums[0] + p * PANEL);
    if (m.scales)
        for (int p = 0; p < panels; ++p)
            for (int e = m.escape_starts[first + p]; e < m.escape_starts[first + p + 1]; ++e) {
                const int input = m.escapes[e].place / PANEL, column = p * PANEL + m.escapes[e].place % PANEL;
                const float missing = m.escapes[e].value - PLACEHOLDER;
                for (int r = 0; r < a.rows; ++r) sums[r][column] += missing * input_of<B>(a, r, input);
            }
}

template <>
void times_panels<Quantized>(Left a, const Matrix& m, ptrdiff_t first, int panels, float (*sums)[WIDE]) {
    for (int i = 0; i < WIDE; i += 16) __builtin_prefetch(m.scales + first * PANEL + i);
    for (int p = 0; p < panels; ++p) times_quantized(a, m, m.data + (first + p) * m.panel_bytes, sums[0] + p * PANEL);
}

// The weights of one output, times `scale`.
template <class B>
void read_output(const Matrix& m, int output, float scale, float* to) {
    const int panel = output / PANEL;
    const B* column = (const B*)(m.data + panel * m.panel_bytes) + output % PANEL;
    if constexpr (std::is_same_v<B, Quantized>) {
        read_quantized(m, output, scale, to);
    } else if constexpr (std::is_same_v<B, Packed12>) {
        const float own = m.scales[output];
        for (int i = 0; i < m.inputs; ++i) {
            const auto pair =
                unpack_pair<uint32_t>(i % 8 / 2, [&](int r) { return column[(i / 8 * 3 + r) * PANEL].bits; });
            to[i] = load_one((const BFloat*)&pair + i % 2) * own * scale;
        }
        for (int e = m.escape_starts[panel]; e < m.escape_starts[panel + 1]; ++e)
            if (const Escape& escape = m.escapes[e]; escape.place % PANEL == output % PANEL)
                to[escape.place / PANEL] = escape.value * own * scale;
    } else if constexpr (PAIRED<B>) {
        for (int i = 0; i < m.inputs; ++i) to[i] = load_one((const BFloat*)(column + i / 2 * PANEL) + i % 2) * scale;
    } else {
        for (int i = 0; i < m.inputs; ++i) to[i] = load_one(column + i * PANEL) * scale;
    }
}

}  // namespace
}  // namespace aquaserve
