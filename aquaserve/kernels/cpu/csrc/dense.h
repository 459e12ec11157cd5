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

// RoPE at one position.
struct Turn {
    int half;
    alignas(64) float cos[MAX_HEAD / 2], sin[MAX_HEAD / 2];

    Turn(const float* rope, int size, int position) : half(size / 2) {
        const float* column = rope + ptrdiff_t(position / PAGE) * size * PAGE + position % PAGE;
        for (int i = 0; i < half; ++i) cos[i] = column[i * PAGE], sin[i] = column[(half + i) * PAGE];
    }

    void apply(const float* x, int heads, float* to) const {
        for (int head = 0; head < heads; ++head, x += 2 * half, to += 2 * half)
            for (int i = 0; i < half; i += LANES) {
                const Vec a = load(x + i), b = load(x + half + i);
                put(to + i, a * load(cos + i) - b * load(sin + i));
                put(to + half + i, b * load(cos + i) + a * load(sin + i));
            }
    }
};

void rotate(int rows, Rows x, const int32_t* positions, const float* rope, int size, Rows out) {
    for_rows(rows, x.width, [&](int row) { Turn(rope, size, positions[row]).apply(x[row], x.width / size, out[row]); });
}

}  // namespace
}  // namespace aquaserve
