// The record chain's products, as 16-bit integer dot products, which do twice the work of fp32's in an instruction.
//
// A token's inputs are scaled to a fixed norm, and so is each output's row of weights. No sum can then overflow, and
// rounding costs about as much as it would in fp16. bf16 would err eight times as much.
#pragma once

#include "gemm.h"

namespace aquaserve {
namespace {

using Line = float[PANEL];  // one number of each token of a strip

// out = `base` + `scales` · (x times m), for a strip. `pairs` is room for half of x, and may be x itself.
void multiply(const IntegerMatrix& m, const Line* x, Line* pairs, Line* out, const Half* scales = nullptr,
              const Line* base = nullptr) {
    constexpr int VECTORS = PANEL / LANES;
    auto input = [&](int i, int v) { return i < m.inputs ? load(x[i] + v * LANES) * m.balance[i] : Vec{}; };
    Vec squares[2][VECTORS] = {}, units[VECTORS], inverses[VECTORS];
    for (int i = 0; i < m.inputs; i += 2)
        for (int j = 0; j < 2; ++j)
            for (int v = 0; v < VECTORS; ++v) squares[j][v] += input(i + j, v) * input(i + j, v);
    for (int v = 0; v < VECTORS; ++v) {
        const Vec sum = squares[0][v] + squares[1][v] + 1e-30f;
        for (int lane = 0; lane < LANES; ++lane) units[v][lane] = sqrtf(sum[lane]) / INPUT_NORM;
        inverses[v] = 1 / units[v];
        if (scales) units[v] *= load(scales + v * LANES);
    }
    for (int i = 0; i < m.inputs; i += 2)
        for (int v = 0; v < VECTORS; ++v) {
            auto rounded = [&](int j) { return Words(input(i + j, v) * inverses[v] + TO_INTEGER); };
            put(pairs[i / 2] + v * LANES, Vec((rounded(0) & 0xffff) | rounded(1) << 16));
        }
    gemm({m.words, m.outputs}, ceil_div(m.inputs, 2), (const Codes<16>*)pairs, PANEL, PANEL, out[0], PANEL);
    for (int o = 0; o < m.outputs; ++o)
        for (int v = 0, t = 0; v < VECTORS; ++v, t += LANES)
            put(out[o] + t, load_int32(out[o] + t) * (units[v] * m.units[o]) + (base ? load(base[o] + t) : Vec{}));
}

}  // namespace
}  // namespace aquaserve
