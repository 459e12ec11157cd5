// Choosing experts, grouping tokens by them, and mixing their outputs. Their matrices are linear.h's business.
#pragma once

#include "simd.h"

namespace aquaserve {
namespace {

void prune(int rows, Rows leading, Rows x, NormBounds bounds, Selector selector, Survivors out) {
    const int experts = selector.experts, active = selector.active, run = leading.width / experts;
    for_rows(rows, x.width + leading.width + 4 * experts * active, [&](int row) {
        auto* lower = (float*)workspace(Area::Private, sizeof(float) * (experts + active));
        float *best = lower + experts, *known = out.stopped + ptrdiff_t(row) * experts;
        const float length = sqrtf(sum_of_squares(x[row], x.width));
        std::memset(best, 0, sizeof(float) * active);  // the K highest lower bounds, in order
        for (int e = 0; e < experts; ++e) {
            known[e] = sqrtf(sum_of_squares(leading[row] + e * run, run));
            lower[e] = fmaxf(known[e] - bounds.error[e] * length, 0);
            int place = active;
            for (; place && lower[e] > best[place - 1]; --place)
                if (place < active) best[place] = best[place - 1];
            if (place < active) best[place] = lower[e];
        }
        for (int e = 0; e < experts; ++e) {
            const float near = known[e] + bounds.error[e] * length, rest = bounds.rest[e] * length;
            const float upper = sqrtf(near * near + rest * rest);
            const bool stops = upper * (1 + bounds.rounding) < best[active - 1] * (1 - bounds.rounding) &&
                               (selector.renormalize || upper - lower[e] <= bounds.tolerance);
            out.experts[ptrdiff_t(row) * experts + e] = stops ? experts : e;
            if (!stops) known[e] = -1;
        }
    });
}

INLINE float norm_of(const float* x, int count, float rest_scale) {
    if (rest_scale == 1) return sqrtf(sum_of_squares(x, count));
    return sqrtf(x[0] * x[0] + rest_scale * rest_scale * sum_of_squares(x + 1, count - 1));
}

void select(int rows, Rows x, Selector selector, const float* bias, const float* stopped, TopKOutput out) {
    const int experts = selector.experts, active = selector.active, run = x.width / experts;
    for_rows(rows, x.width + 4 * experts * active, [&](int row) {
        auto* scores = (float*)workspace(Area::Private, (sizeof(float) + sizeof(bool)) * experts);
        auto* taken = (bool*)(scores + experts);
        const float* known = stopped ? stopped + ptrdiff_t(row) * experts : nullptr;
        auto has_stopped = [&](int e) { return known && known[e] >= 0; };
        for (int e = 0; e < experts; ++e) {
            if (has_stopped(e))
                scores[e] = known[e];
            else
                scores[e] = selector.by_norm ? norm_of(x[row] + e * run, run, selector.rest_scale) : x[row][e];
            if (selector.sigmoid) scores[e] = 1 / (1 + expf(-scores[e]));
            taken[e] = false;
        }
        auto merit = [&](int e) { return bias ? scores[e] + bias[e] : scores[e]; };
        int32_t* chosen = out.experts + ptrdiff_t(row) * active;
        for (int k = 0; k < active; ++k) {
            int best = -1;
            for (int e = 0; e < experts; ++e)
                if (!taken[e] && !has_stopped(e) && (best < 0 || merit(e) > merit(best))) best = e;
            taken[chosen[k] = best] = true;
        }
        const float top = scores[chosen[0]];
        float total = 0;
        for (int e = 0; e < experts; ++e)
            if (taken[e] || !selector.renormalize)
                total += scores[e] = selector.sigmoid ? scores[e] : expf(scores[e] - top);
        if (selector.sigmoid) total = selector.renormalize ? total + 1e-20f : 1;
        for (int k = 0; k < active; ++k) out.shares[ptrdiff_t(row) * active + k] = scores[chosen[k]] / total;
    });
}

// A counting sort, filled from the back so that each expert's end turns into its start.
void dispatch(int rows, TopKOutput choice, int64_t* load, int experts, Dispatch out) {
    const int pairs = rows * choice.active;
    std::memset(out.starts, 0, sizeof(int32_t) * (experts + 1));
    for (int pair = 0; pair < pairs; ++pair) ++out.starts[choice.experts[pair]], ++load[choice.experts[pair]];
    for (int e = 0; e < experts; ++e) out.starts[e + 1] += out.starts[e];
    for (int pair = pairs - 1; pair >= 0; --pair) out.pairs[--out.starts[choice.experts[pair]]] = pair;
}

// Only experts from `first` to `end` count.
void combine(int rows, Rows x, TopKOutput choice, Rows residual, float scale, int first, int end, Rows out) {
    for_rows(rows, x.width, [&](int row) {
        const float* shares = choice.shares + ptrdiff_t(row) * choice.active;
        const int32_t* experts = choice.experts + ptrdiff_t(row) * choice.active;
        for_vectors(out.width, [&](int i, int n) {
            Vec mixed{};
            for (int k = 0; k < choice.active; ++k)
                if (first <= experts[k] && experts[k] < end) mixed += shares[k] * load(x[row] + k * out.width + i, n);
            put(out[row] + i, (residual.data ? load(residual[row] + i, n) : Vec{}) + scale * mixed, n);
        });
    });
}

}  // namespace
}  // namespace aquaserve
