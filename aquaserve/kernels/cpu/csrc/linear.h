// Linear layers and their embedding table. A dense layer is a grouped one with a single expert.
#pragma once

#include "gemm.h"

namespace aquaserve {
namespace {

#if defined(__AVX512BF16__)
template <class T>
using Packed = std::conditional_t<std::is_same_v<T, BFloat>, BFloatPair, T>;
#else
template <class T>
using Packed = T;
#endif

constexpr int BLOCK_BYTES = 256 << 10;  // of activations, which stay in the L2 cache while the weights pass by
constexpr int BLOCK_ROWS = 192;
constexpr int STREAM_AHEAD = 4096;

// Rows that go through the same expert together.
struct Block {
    int first, rows, expert;
};

// Writes one row of a left operand whose runs are `run_stride` apart.
template <class B>
INLINE void pack_row(const float* x, int inputs, float* to, ptrdiff_t run_stride) {
    if constexpr (std::is_same_v<B, BFloatPair>) {
#if defined(__AVX512BF16__)
        for_vectors(inputs, [&](int i, int n) {
            const auto bits = _mm512_cvtneps_pbh(load(x + i, n));
            std::memcpy(to + i / 2 / RUN * run_stride + i / 2 % RUN, &bits, sizeof bits);
        });
#endif
    } else {
        for_vectors(inputs, [&](int i, int n) { put(to + i / RUN * run_stride + i % RUN, load(x + i, n)); });
    }
}

// Rows starts[e] to starts[e + 1] go through expert e. input(row) gives a row, and output(row, column, y, lanes)
// takes a vector of its result.
template <class B, class Input, class Output>
void multiply(const Matrix& m, const int32_t* starts, Input&& input, Output&& output) {
    const int depth = int(m.panel_bytes / (PANEL * sizeof(B))), words = round_up(depth, RUN), rows = starts[m.experts];
    const int most = max(min(BLOCK_BYTES / (4 * depth), BLOCK_ROWS), BLOCK_ROWS / 4) / TILE_ROWS * TILE_ROWS;
    auto* blocks = (Block*)workspace(Area::Plan, sizeof(Block) * (rows / most + m.experts) + sizeof(int) * rows);
    int* block_of = (int*)(blocks + rows / most + m.experts);
    int count = 0;
    for (int e = 0; e < m.experts; ++e)
        for (int row = starts[e]; row < starts[e + 1]; ++count) {
            const int left = starts[e + 1] - row, even = ceil_div(left, ceil_div(left, most));
            blocks[count] = {row, min(round_up(even, TILE_ROWS), left), e};
            for (int i = 0; i < blocks[count].rows; ++i) block_of[row++] = count;
        }
    if (!count) return;

    auto* packed = (float*)workspace(Area::Shared, sizeof(float) * rows * words);
    for_rows(rows, m.inputs, [&](int row) {
        const Block& block = blocks[block_of[row]];
        float* to = packed + ptrdiff_t(block.first) * words + (row - block.first) * RUN;
        pack_row<B>(input(row), m.inputs, to, block.rows * RUN);
    });

    // A task streams neighbouring panels. More of them than threads evens out the cores, where they are long enough.
    const bool brief = int64_t(rows) * m.panels * m.panel_bytes < (int64_t(threads()) << 21);
    const int parts = min(m.panels, ceil_div(threads() * (brief ? 1 : 8), count));
    parallel(count * parts, [&](int task) {
        const Block& block = blocks[task / parts];
        const Left a{packed + ptrdiff_t(block.first) * words, block.rows};
        const ptrdiff_t ahead = block.rows <= TILE_ROWS ? STREAM_AHEAD : m.panel_bytes;
        alignas(64) float sums[BLOCK_ROWS][PANEL];
        for (int p = m.panels * (task % parts) / parts; p < m.panels * (task % parts + 1) / parts; ++p) {
            const char* panel = m.data + (ptrdiff_t(block.expert) * m.panels + p) * m.panel_bytes;
            gemm(a, depth, (const B*)panel, PANEL, PANEL, sums[0], PANEL, false, ahead);
            const int width = m.gated ? PANEL / 2 : PANEL;
            for (int r = 0; r < block.rows; ++r) {
                auto at = [&](int i) { return load(sums[r] + i) + (m.bias ? load(m.bias + p * PANEL + i) : Vec{}); };
                for_vectors(min(width, m.outputs - p * width), [&](int i, int n) __attribute__((always_inline)) {
                    output(block.first + r, p * width + i, m.gated ? silu(at(i)) * at(i + width) : at(i), n);
                });
            }
        }
    });
}

void linear(int rows, Rows x, Matrix m, Rows residual, float scale, Rows out) {
    const int32_t starts[] = {0, rows};
    with_type(m.dtype, [&](auto type) {
        multiply<Packed<decltype(type)>>(
            m, starts, [&](int row) { return x[row]; },
            [&](int row, int column, Vec y, int n) __attribute__((always_inline)) {
                put(out[row] + column, y * scale + (residual.data ? load(residual[row] + column, n) : Vec{}), n);
            });
    });
}

void grouped_linear(int, Rows x, Matrix m, Dispatch dispatch, Source source, Rows gate, Rows out) {
    auto input = [&](int row) {
        const int pair = dispatch.pairs[row];
        int run = source == Source::Pair ? pair % dispatch.active : 0;
        if (source == Source::Expert)
            while (dispatch.starts[run + 1] <= row) ++run;
        return x[pair / dispatch.active] + ptrdiff_t(run) * m.inputs;
    };
    auto output = [&](int row, int column, Vec y, int n) __attribute__((always_inline)) {
        const unsigned pair = dispatch.pairs[row], token = pair / dispatch.active;
        column += pair % dispatch.active * m.outputs;
        put(out[token] + column, gate.data ? silu(load(gate[token] + column, n)) * y : y, n);
    };
    with_type(m.dtype, [&](auto type) { multiply<Packed<decltype(type)>>(m, dispatch.starts, input, output); });
}

void embed(int rows, const int32_t* ids, Matrix table, float scale, Rows out) {
    with_type(table.dtype, [&](auto type) {
        using T = decltype(type);
        constexpr int TOGETHER = sizeof(Packed<T>) / sizeof(T);
        for_rows(rows, 16 * table.inputs, [&](int row) {
            const T* column =
                (const T*)(table.data + ids[row] / PANEL * table.panel_bytes) + ids[row] % PANEL * TOGETHER;
            for (int i = 0; i < table.inputs; ++i)
                out[row][i] = scale * load_one(column + i / TOGETHER * PANEL * TOGETHER + i % TOGETHER);
        });
    });
}

}  // namespace
}  // namespace aquaserve
