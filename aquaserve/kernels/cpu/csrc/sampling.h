// Penalties, grammars' masks, and drawing a token from each row of logits.
//
// A draw inverts the cumulative weights at a number made from its seed, so it doesn't depend on the rest of the batch.
// Top-p needs no sort: a drawn token is kept if the likelier ones weigh less than p, and otherwise it is drawn again
// from those likelier ones, which still include the whole nucleus.
#pragma once

#include "simd.h"

namespace aquaserve {
namespace {

constexpr int BUCKET = 256;  // tokens whose weights are summed together, so that a draw needn't add them one by one

// The first of the largest, or −1 if any is NaN or the largest is infinite.
int likeliest(const float* x, int count) {
    Vec tops = splat(-INFINITY);
    Ints places{}, broken{};
    for_vectors(count, [&](int i, int n) __attribute__((always_inline)) {
        const Vec v = lane_numbers() < n ? load(x + i, n) : splat(-INFINITY);
        places = v > tops ? lane_numbers() + i : places;
        tops = max(v, tops), broken |= v != v;
    });
    const float top = max_of(tops);
    int first = count;
    for (int lane = 0; lane < LANES; ++lane) {
        if (broken[lane]) return -1;
        if (tops[lane] == top) first = min(first, places[lane]);
    }
    return fabsf(top) < INFINITY ? first : -1;
}

float kth_largest(const float* x, int count, int k, float* heap) {
    for (int i = 0; i < k; ++i) heap[i] = -INFINITY;
    for_vectors(count, [&](int i, int n) __attribute__((always_inline)) {
        if (n == LANES && max_of(load(x + i)) <= heap[0]) return;
        for (int j = i; j < i + n; ++j) {
            if (x[j] <= heap[0]) continue;
            int at = 0;
            for (int child; (child = 2 * at + 1) < k; heap[at] = heap[child], at = child) {
                child += child + 1 < k && heap[child + 1] < heap[child];
                if (heap[child] >= x[j]) break;
            }
            heap[at] = x[j];
        }
    });
    return heap[0];
}

// Sums each bucket's weights that are above `floor`, and returns the sum of them all.
double sum_above(const float* weights, int buckets, float floor, float* sums) {
    double total = 0;
    for (int b = 0; b < buckets; ++b) {
        Vec sum{};
        for (int i = b * BUCKET; i < (b + 1) * BUCKET; i += LANES)
            sum += load(weights + i) > floor ? load(weights + i) : Vec{};
        total += sums[b] = sum_of(sum);
    }
    return total;
}

// The token at which the running sum of those weights passes `left`, or the last of them if rounding keeps it short.
int token_at(const float* weights, int buckets, float floor, const float* sums, double left) {
    while (!sums[buckets - 1]) --buckets;
    int b = 0, token = 0;
    for (; b < buckets - 1 && left >= sums[b]; ++b) left -= sums[b];
    for (int i = b * BUCKET; i < (b + 1) * BUCKET && left >= 0; ++i)
        if (weights[i] > floor) token = i, left -= weights[i];
    return token;
}

int draw_one(const float* x, int count, const Draw& settings) {
    const int best = likeliest(x, count), buckets = ceil_div(count, BUCKET);
    if (best < 0 || !settings.temperature) return best;
    auto* weights = (float*)workspace(Area::Private, sizeof(float) * buckets * (BUCKET + 1));
    float* sums = weights + buckets * BUCKET;
    const float top = x[best], coldness = 1 / settings.temperature;
    const float least = settings.top_k ? kth_largest(x, count, settings.top_k, weights) : -INFINITY;
    std::memset(sums - BUCKET, 0, sizeof(float) * BUCKET);
    for_vectors(count, [&](int i, int n) __attribute__((always_inline)) {
        const Vec logit = load(x + i, n), weight = exp((logit - top) * coldness);
        put(weights + i, (logit >= least) & (weight >= settings.min_p) ? weight : Vec{}, n);
    });

    double total = sum_above(weights, buckets, 0, sums);
    const double nucleus = settings.top_p * total;
    float floor = 0;
    for (uint64_t state = settings.seed;;) {
        uint64_t bits = state += 0x9e3779b97f4a7c15;  // SplitMix64
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9, bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
        const int token = token_at(weights, buckets, floor, sums, (bits >> 11) * 0x1p-53 * total);
        if (settings.top_p >= 1 || weights[token] == 1) return token;
        total = sum_above(weights, buckets, floor = weights[token], sums);
        if (total < nucleus || !total) return token;
    }
}

void draw(int rows, Rows logits, const Draw* settings, int16_t* counts, int32_t* tokens) {
    parallel(rows, [&](int row) {
        const int token = tokens[row] = draw_one(logits[row], logits.width, settings[row]);
        if (token < 0 || settings[row].counts < 0) return;
        int16_t& count = counts[ptrdiff_t(settings[row].counts) * logits.width + token];
        if (count <= INT16_MAX - 2) count += 2;
    });
}

void adjust_logits(int rows, Rows logits, const Draw* settings, const int16_t* counts, const int32_t* masks, Rows out) {
    const int vocab = logits.width;
    parallel(rows, [&](int row) {
        const Draw own = settings[row];
        float* x = out[row];
        std::memcpy(x, logits[row], sizeof(float) * vocab);
        for (int start = 0; own.counts >= 0 && start < vocab; start += BUCKET) {
            const int16_t* seen = counts + ptrdiff_t(own.counts) * vocab;
            const int end = min(start + BUCKET, vocab);
            int16_t any = 0;
            for (int i = start; i < end; ++i) any |= seen[i];
            for (int i = start; any && i < end; ++i) {
                if (!seen[i]) continue;
                x[i] = x[i] > 0 ? x[i] / own.repetition_penalty : x[i] * own.repetition_penalty;
                if (seen[i] > 1) x[i] -= own.presence_penalty + own.frequency_penalty * (seen[i] >> 1);
            }
        }
        if (own.mask < 0) return;
        const int32_t* words = masks + ptrdiff_t(own.mask) * ceil_div(vocab, 32);
        for_vectors(vocab, [&](int i, int n) __attribute__((always_inline)) {
            const Ints allowed = (Ints{} + words[i / 32]) >> (lane_numbers() + i % 32) & 1;
            put(x + i, allowed != 0 ? load(x + i, n) : splat(-INFINITY), n);
        });
    });
}

}  // namespace
}  // namespace aquaserve
