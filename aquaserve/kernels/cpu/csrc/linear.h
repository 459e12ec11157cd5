// Linear layers, their norms and the embedding table. A dense layer is a grouped one with a single expert.
#pragma once

#include "panel.h"

namespace aquaserve {
namespace {

constexpr int BLOCK_BYTES = 256 << 10;  // of activations, which stay in the L2 cache while the weights pass by
constexpr int BLOCK_ROWS = 192;

// Rows that go through the same expert together.
struct Block {
    int first, rows, expert;
};

void copy(int rows, Rows x, Rows out) {
    for_rows(rows, x.width, [&](int row) { std::memcpy(out[row], x[row], sizeof(float) * x.width); });
}

void rms_norm(int rows, Rows x, const float* gain, int run, float eps, Rows residual, Rows out) {
    for_rows(rows, x.width, [&](int row) {
        for (int first = 0; first < x.width; first += run) {
            const float* from = x[row] + first;
            const float scale = 1 / sqrtf(sum_of_squares(from, run) / run + eps);
            for_vectors(run, [&](int i, int n) {
                const Vec y = load(from + i, n) * scale * load(gain + i, n);
                put(out[row] + first + i, residual.data ? y + load(residual[row] + first + i, n) : y, n);
            });
        }
    });
}

void gate(int rows, Rows x, Rows gates, Activation activation, const float* bias, Rows out) {
    const int run = x.width / gates.width;
    for_rows(rows, x.width, [&](int row) {
        auto act = [&](int i, int n, Vec g) { put(out[row] + i, activate(load(x[row] + i, n), g, activation), n); };
        if (run == 1 && !bias) return for_vectors(x.width, [&](int i, int n) { act(i, n, load(gates[row] + i, n)); });
        for (int g = 0; g < gates.width; ++g)
            for_vectors(run, [&](int i, int n) { act(g * run + i, n, splat(gates[row][g] + (bias ? bias[g] : 0))); });
    });
}

// RMS normalization of the inputs, unless `gain` is null.
struct Norm {
    const float* gain;
    float eps;
};

// Writes one row of a left operand whose runs are `run_stride` apart.
template <class B>
INLINE void pack_row(const float* x, int inputs, Norm norm, float* to, ptrdiff_t run_stride) {
    const float scale = norm.gain ? 1 / sqrtf(sum_of_squares(x, inputs) / inputs + norm.eps) : 1;
    auto read = [&](int i, int n) __attribute__((always_inline)) {
        return norm.gain ? load(x + i, n) * scale * load(norm.gain + i, n) : load(x + i, n);
    };
    if constexpr (PAIRED<B>) {
#if defined(__AVX512BF16__)
        for_vectors(inputs, [&](int i, int n) {
            const auto bits = _mm512_cvtneps_pbh(read(i, n));
            std::memcpy(to + i / 2 / RUN * run_stride + i / 2 % RUN, &bits, sizeof bits);
        });
#endif
    } else {
        if (const int last = round_up(inputs, 8) - LANES; last >= inputs)  // a 12-bit matrix has whole eights
            put(to + last / RUN * run_stride + last % RUN, Vec{});
        for_vectors(inputs, [&](int i, int n) { put(to + i / RUN * run_stride + i % RUN, read(i, n)); });
    }
}

// Writes row `row` of a block's left operand, for a quantized matrix.
void pack_rounded(const float* x, const Matrix& m, Norm norm, const Block& block, int row, float* to) {
    auto* normed = (float*)workspace(Area::Private, sizeof(float) * (m.inputs + padded_columns(m)));
    if (norm.gain) {
        const float scale = 1 / sqrtf(sum_of_squares(x, m.inputs) / m.inputs + norm.eps);
        for_vectors(m.inputs,
                    [&](int i, int n) { put(normed + i, load(x + i, n) * scale * load(norm.gain + i, n), n); });
        x = normed;
    }
    if (m.order || m.columns < padded_columns(m)) {
        float* columns = normed + m.inputs;
        for (int i = 0; i < padded_columns(m); ++i)
            columns[i] = i >= m.columns ? 0 : x[m.order ? m.order[ptrdiff_t(block.expert) * m.columns + i] : i];
        x = columns;
    }
    const int first = row / TILE_ROWS * TILE_ROWS, rows = min(TILE_ROWS, block.rows - first);
    (m.grid == Grid::Int8 ? round_row<false> : round_row<true>)(x, m, to + first * row_words(m), rows, row - first);
}

// Rows starts[e] to starts[e + 1] go through expert e. input(row) gives a row, and output(row, e, column, y, lanes)
// takes a vector of its result.
template <class B, class Input, class Output>
void multiply(const Matrix& m, const int32_t* starts, Norm norm, Input&& input, Output&& output) {
    const int depth = depth_of<B>(m), words = round_up(depth, RUN), rows = starts[m.experts];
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
    for_rows(rows - starts[0], m.inputs, [&](int row) {
        row += starts[0];
        const Block& block = blocks[block_of[row]];
        float* to = packed + ptrdiff_t(block.first) * words;
        if constexpr (std::is_same_v<B, Quantized>)
            pack_rounded(input(row), m, norm, block, row - block.first, to);
        else
            pack_row<B>(input(row), m.inputs, norm, to + (row - block.first) * RUN, block.rows * RUN);
    });

    // A thread's tasks are neighbours, so each fetches the next one's weights.
    const int each = rows - starts[0] > FEW_ROWS ? 2 : 1, parts = ceil_div(m.panels, each), width = m.gated ? PANEL / 2 : PANEL;
    parallel(count * parts, [&](int task) {
        const Block& block = blocks[task / parts];
        const int first = task % parts * each, panels = min(each, m.panels - first);
        const ptrdiff_t panel = ptrdiff_t(block.expert) * m.panels + first;
        alignas(64) float sums[BLOCK_ROWS][WIDE];
        times_panels<B>({packed + ptrdiff_t(block.first) * words, block.rows}, m, panel, panels, sums);
        for (int p = 0; p < panels; ++p) {
            const int column = (first + p) * width;
            for_vectors(min(width, m.outputs - column), [&](int i, int n) __attribute__((always_inline)) {
                const int j = m.gated ? i + width : i;
                auto at = [&](const float* all, int k, float absent) {
                    return all ? load(all + (panel + p) * PANEL + k) : splat(absent);
                };
                const Vec scale = at(m.scales, j, 1), bias = at(m.bias, j, 0);
                const Vec gate_scale = at(m.scales, i, 1), gate_bias = at(m.bias, i, 0);
                for (int r = 0; r < block.rows; ++r) {
                    Vec y = load(sums[r] + p * PANEL + j) * scale + bias;
                    if (m.gated) y = activate(y, load(sums[r] + p * PANEL + i) * gate_scale + gate_bias, m.activation);
                    output(block.first + r, block.expert, column + i, y, n);
                }
            });
        }
    });
}

void linear(int rows, Rows x, const float* gain, float eps, Matrix m, Rows residual, float scale, Rows out) {
    const int32_t starts[] = {0, rows};
    with_weights(m, [&](auto type) {
        multiply<decltype(type)>(
            m, starts, {gain, eps}, [&](int row) { return x[row]; },
            [&](int row, int, int column, Vec y, int n) __attribute__((always_inline)) {
                put(out[row] + column, y * scale + (residual.data ? load(residual[row] + column, n) : Vec{}), n);
            });
    });
}

void grouped_linear(int, Rows x, Matrix m, Dispatch dispatch, ExpertInput source, Gate gate, Rows out) {
    auto input = [&](int row) {
        const int pair = dispatch.pairs[row];
        int run = source == ExpertInput::Pair ? pair % dispatch.active : 0;
        if (source == ExpertInput::Expert)
            while (dispatch.starts[run + 1] <= row) ++run;
        return x[pair / dispatch.active] + ptrdiff_t(run) * m.inputs;
    };
    auto output = [&](int row, int expert, int column, Vec y, int n) __attribute__((always_inline)) {
        const unsigned pair = dispatch.pairs[row], token = pair / dispatch.active;
        const int run = pair % dispatch.active * m.outputs;
        if (gate.rows.data) y *= silu(load(gate.rows[token] + (gate.step ? expert * gate.step : run) + column, n));
        put(out[token] + run + column, y, n);
    };
    with_weights(m, [&](auto type) { multiply<decltype(type)>(m, dispatch.starts, {}, input, output); });
}

void embed(int rows, const int32_t* ids, Matrix table, float scale, Rows out) {
    with_weights(table, [&](auto type) {
        for_rows(rows, 16 * table.inputs,
                 [&](int row) { read_output<decltype(type)>(table, ids[row], scale, out[row]); });
    });
}

}  // namespace
}  // namespace aquaserve
