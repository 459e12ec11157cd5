// The decoder's operations on single rows.
#pragma once

#include "simd.h"

namespace aquaserve {
namespace {

void rms_norm(int rows, Rows x, const float* gain, int run, float eps, Rows out) {
    for_rows(rows, x.width, [&](int row) {
        for (int first = 0; first < x.width; first += run) {
            const float* from = x[row] + first;
            const float scale = 1 / sqrtf(sum_of_squares(from, run) / run + eps);
            for_vectors(run, [&](int i, int n) {
                put(out[row] + first + i, load(from + i, n) * scale * load(gain + i, n), n);
            });
        }
    });
}

void rotate(int rows, Rows x, const int32_t* positions, const float* rope, int size, Rows out) {
    const int half = size / 2;
    for_rows(rows, x.width, [&](int row) {
        const float* column = rope + ptrdiff_t(positions[row] / PAGE) * size * PAGE + positions[row] % PAGE;
        for (int i = 0; i < half; i += LANES) {
            Vec cos, sin;
            for (int lane = 0; lane < LANES; ++lane)
                cos[lane] = column[(i + lane) * PAGE], sin[lane] = column[(half + i + lane) * PAGE];
            for (int at = i; at < x.width; at += size) {
                const Vec a = load(x[row] + at), b = load(x[row] + at + half);
                put(out[row] + at, a * cos - b * sin);
                put(out[row] + at + half, b * cos + a * sin);
            }
        }
    });
}

}  // namespace
}  // namespace aquaserve
