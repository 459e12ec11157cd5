// Recurrent layers. layout.Recurrence has the maths, and layout.States the tiles.
#pragma once

#include "simd.h"

namespace aquaserve {
namespace {

constexpr int TILE_VECTORS = STATE_COLUMNS / LANES;

INLINE float* state_tile(const States& states, int entry, int layer, int tile) {
    if (entry < 0) return nullptr;
    const int index = layer * states.shape.tiles + tile;
    const int block = states.table[ptrdiff_t(entry) * states.parts + index / states.tiles_per_block];
    return (float*)states.arena[block] +
           ptrdiff_t(index % states.tiles_per_block) * states.shape.key_size * STATE_COLUMNS;
}

void convolve(int, Rows x, RecurrentWeights weights, States states, Worklist<StateSegment> work, int layer, Rows out) {
    const int channels = states.shape.tile_channels, tiles = states.shape.tiles - states.shape.state_tiles;
    parallel(*work.count * tiles, [&](int task) {
        const StateSegment& s = work.rows[task / tiles];
        const int first = task % tiles * channels, width = min(channels, x.width - first);
        auto tile = [&](int entry) {
            return state_tile(states, entry, layer, states.shape.state_tiles + task % tiles);
        };
        auto* before =
            (float*)workspace(Area::Private, sizeof(float) * TAPS * channels);  // the target may be the source
        const size_t bytes = sizeof(float) * (TAPS - 1) * channels;
        s.source < 0 ? std::memset(before, 0, bytes) : std::memcpy(before, tile(s.source), bytes);
        auto input = [&](int t) { return t < 0 ? before + (t + TAPS - 1) * channels : x[s.row + t] + first; };

        for (int t = 0; t < s.size; ++t) {
            const float* inputs[TAPS];
            for (int tap = 0; tap < TAPS; ++tap) inputs[tap] = input(t + tap + 1 - TAPS);
            for_vectors(width, [&](int i, int n) {
                Vec sum = load(weights.bias + first + i, n);
                for (int tap = 0; tap < TAPS; ++tap)
                    sum += load(inputs[tap] + i, n) * load(weights.taps + tap * x.width + first + i, n);
                put(out[s.row + t] + first + i, silu(sum), n);
            });
        }
        auto keep = [&](int entry, int tokens) {
            for (int i = 0; entry >= 0 && i < TAPS - 1; ++i)
                std::memcpy(tile(entry) + i * channels, input(tokens + i + 1 - TAPS), sizeof(float) * width);
        };
        keep(s.snapshot, s.snapshot_after), keep(s.target, s.size);
    });
}

// Takes a tile of S through one token, from `from` to `to`, and writes y. `ahead` is fetched meanwhile.
INLINE void advance_tile(const Recurrence& shape, const float* from, float* to, const float* q, const float* k,
                         const float* v, float decay, float amount, float skip, float* y, const float* ahead) {
    const int size = shape.key_size;
    Vec u[TILE_VECTORS], sums[TILE_VECTORS] = {};
    float q_scale = 1;
    for (int c = 0; c < TILE_VECTORS; ++c) u[c] = load(v + c * LANES) * amount;
    if (shape.delta_rule) {
        const float k_scale = 1 / sqrtf(sum_of_squares(k, size) + 1e-6f);
        q_scale = 1 / sqrtf((sum_of_squares(q, size) + 1e-6f) * size);
        Vec known[2][TILE_VECTORS] = {};  // Sᵀk, in two chains
        for (int i = 0; i < size; i += 2) {
            __builtin_prefetch(ahead + i * STATE_COLUMNS / 2, 1, 2),
                __builtin_prefetch(ahead + (i + 1) * STATE_COLUMNS / 2, 1, 2);
#pragma GCC unroll 16
            for (int j = 0; j < 2 * TILE_VECTORS; ++j)
                known[j / TILE_VECTORS][j % TILE_VECTORS] +=
                    load(from + i * STATE_COLUMNS + j * LANES) * k[i + j / TILE_VECTORS];
        }
        for (int c = 0; c < TILE_VECTORS; ++c)
            u[c] = (u[c] - (known[0][c] + known[1][c]) * (amount * decay * k_scale)) * k_scale;
    }
    for (int i = 0; i < size; ++i) {
        __builtin_prefetch(ahead + (size + i) * STATE_COLUMNS / 2, 1, 2);
        if (!shape.delta_rule) __builtin_prefetch(ahead + i * STATE_COLUMNS / 2, 1, 2);
        const float key = k[i], query = q[i];
#pragma GCC unroll 8
        for (int c = 0; c < TILE_VECTORS; ++c) {
            const Vec state = load(from + i * STATE_COLUMNS + c * LANES) * decay + u[c] * key;
            put(to + i * STATE_COLUMNS + c * LANES, state);
            sums[c] += state * query;
        }
    }
    for (int c = 0; c < TILE_VECTORS; ++c) put(y + c * LANES, sums[c] * q_scale + load(v + c * LANES) * skip);
}

// A tile's columns need no others, so each task keeps one in the L1 cache for all of a segment's tokens.
void scan(int, Rows x, Rows gates, RecurrentWeights weights, States states, Worklist<StateSegment> work, int layer,
          Rows out) {
    const Recurrence& shape = states.shape;
    const int tiles = shape.state_tiles, keys = shape.key_heads * shape.key_size;
    const size_t bytes = sizeof(float) * shape.key_size * STATE_COLUMNS;
    parallel(*work.count * tiles, [&](int task) {
        // Segments vary quickest, so that each thread's run of tasks has its share of the long ones.
        const StateSegment& s = work.rows[task % *work.count];
        const int tile = task / *work.count, column = tile * STATE_COLUMNS, head = column / shape.value_size;
        const int key = head / (shape.heads / shape.key_heads) * shape.key_size;
        float* own = s.target < 0 ? (float*)workspace(Area::Private, bytes) : state_tile(states, s.target, layer, tile);
        const float* from =
            s.source < 0 ? (float*)std::memset(own, 0, bytes) : state_tile(states, s.source, layer, tile);
        const int next = min(task + 1, *work.count * tiles - 1);
        const float* ahead = state_tile(states, work.rows[next % *work.count].source, layer, next / *work.count);
        for (int t = 0; t < s.size; ++t, from = own) {
            const float *token = x[s.row + t], *own_gates = gates[s.row + t];
            const float a = own_gates[head] + weights.step_bias[head], step = a > 20 ? a : log1pf(expf(a));
            const float amount = shape.delta_rule ? 1 / (1 + expf(-own_gates[shape.heads + head])) : step;
            const float decay = exp(splat(-weights.rate[head] * step))[0];
            advance_tile(shape, from, own, token + key, token + keys + key, token + 2 * keys + column, decay, amount,
                         weights.skip[head], out[s.row + t] + column, ahead && !t ? ahead : own);
            if (s.snapshot >= 0 && t + 1 == s.snapshot_after)
                std::memcpy(state_tile(states, s.snapshot, layer, tile), own, bytes);
        }
    });
}

}  // namespace
}  // namespace aquaserve
