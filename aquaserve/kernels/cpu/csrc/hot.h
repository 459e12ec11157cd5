// Making hot copies and attending to them.
//
// Queries and softmax weights are rounded to 16-bit integers, which is far finer than any code. Both of attention's
// products are then integer dot products on the codes as they lie, unpacked in registers by a shift and a mask.
#pragma once

#include "exact.h"

namespace aquaserve {
namespace {

constexpr float INT16_LIMIT = 32767;  // times 255, 128 times over, it still fits an int32
constexpr float LN_2 = 0.69314718f;

// The parts of one head's share of a hot copy. layout.HotCode describes them.
struct HotSlab {
    Half *mean, *key_steps, *value_steps;
    uint32_t *keys, *values;
};

INLINE HotSlab hot_slab(const HotPages& hot, const HotCode& code, int entry, int head) {
    const int block = hot.table[ptrdiff_t(entry) * hot.parts + code.places[2 * head]], size = hot.heads.size;
    Half* mean = (Half*)(hot.arena[block] + code.places[2 * head + 1]);
    auto* keys = (uint32_t*)(mean + size + 2 * PAGE);
    return {mean, mean + size, mean + size + PAGE, keys, keys + size * code.key_width / 32 * PAGE};
}

// The code of a number is this much above it, in steps.
INLINE float centre_of(int width) { return ((1 << width) - 1) / 2.f; }

// Packs z[depth][columns], which is in steps and whose rows are RUN apart.
INLINE void pack_codes(const float* z, int depth, int columns, int width, uint32_t* words) {
    const int n = 32 / width;
    for (int row = 0; row < depth; row += n, words += columns)
        for (int c = 0; c < columns; c += LANES) {
            Words word{};
            for (int i = 0; i < n; ++i) {
                const Vec lifted = load(z + (row + i) * RUN + c) + float(1 << (width - 1));
                const Vec clamped = min(max(lifted, Vec{}), splat((1 << width) - 1));  // NaN becomes 0
                word |= Words(__builtin_convertvector(clamped, Ints)) << (i % 2 * 16 + i / 2 * width);
            }
            std::memcpy(words + c, &word, sizeof word);
        }
}

// Stores the steps for these sums of squares, and returns their inverses.
INLINE Vec keep_steps(Vec squares, int size, float factor, Half* steps) {
    for (int lane = 0; lane < LANES; ++lane) squares[lane] = sqrtf(squares[lane] / size);
    put(steps, min(squares * factor, splat(65504.f)));
    return 1 / max(load(steps), splat(1e-30f));
}

template <class T>
void encode_head(const T* slab, const HotSlab& to, const HotCode& code, int head, int size, int sinks) {
    auto* x = (float (*)[RUN])workspace(Area::Private, sizeof(float) * 2 * PAGE * RUN);
    auto* z = x + PAGE;

    for (int i = 0; i < size; ++i) {
        Vec sum{};
        for (int t = 0; t < PAGE; t += LANES) sum += lane_numbers() + t < sinks ? Vec{} : load(slab + i * PAGE + t);
        put(to.mean + i, splat(min(max(sum_of(sum) / (PAGE - sinks), -65504.f), 65504.f)), 1);
        const float mean = load_one(to.mean + i);
        for (int t = 0; t < PAGE; t += LANES)
            put(x[i] + t, lane_numbers() + t < sinks ? Vec{} : load(slab + i * PAGE + t) - mean);
    }
    gemm({code.from_keys + head * size * RUN, size}, size, x[0], RUN, PAGE, z[0], RUN);
    for (int t = 0; t < PAGE; t += LANES) {
        Vec squares{};
        for (int i = 0; i < size; ++i) squares += load(z[i] + t) * load(z[i] + t);
        const Vec inverse = keep_steps(squares, size, code.key_step, to.key_steps + t);
        for (int i = 0; i < size; ++i) put(z[i] + t, load(z[i] + t) * inverse);
    }
    pack_codes(z[0], size, PAGE, code.key_width, to.keys);

    for (int t = 0; t < PAGE; ++t)
        for (int i = 0; i < size; i += LANES)
            put(x[t] + i, t < sinks ? Vec{} : load(slab + (PAGE + t) * size + i) - load(code.mean + head * size + i));
    gemm({x[0], PAGE}, size, (const Half*)code.from_values + head * size * size, size, size, z[0], RUN);
    for (int t = 0; t < PAGE; t += LANES) {
        Vec squares;
        for (int lane = 0; lane < LANES; ++lane) squares[lane] = sum_of_squares(z[t + lane], size);
        const Vec inverse = keep_steps(squares, size, code.value_step, to.value_steps + t);
        for (int lane = 0; lane < LANES; ++lane)
            for (int i = 0; i < size; i += LANES) put(z[t + lane] + i, load(z[t + lane] + i) * inverse[lane]);
    }
    pack_codes(z[0], PAGE, size, code.value_width, to.values);
}

void encode_hot(int, HotPages hot, Worklist<HotEncodeItem> work, HotCode code, ExactPages source, int source_layer) {
    const Heads& heads = hot.heads;
    with_type(heads.dtype, [&](auto type) {
        using T = decltype(type);
        parallel(*work.count * heads.kv, [&](int task) {
            const HotEncodeItem& item = work.rows[task / heads.kv];
            const int head = task % heads.kv;
            const T* slab = slab_of<T>(source, item.entry, source_layer, head);
            if (!item.page && item.sinks >= 0)
                keep_sinks(heads, slab, sinks_of<T>(heads, hot.arena, item.sinks, code.layer, head));
            encode_head(slab, hot_slab(hot, code, item.target, head), code, head, heads.size, item.page ? 0 : SINKS);
        });
    });
}

// Rounds x to int16, writes that, and adds it to `sum`, in its low 22 bits.
INLINE void put_int16(int16_t* to, Vec x, Words& sum) {
    const Words shifted = Words(x + 0x1.8p23f);  // which leaves the nearest integer in the low bits
    const Shorts bits = __builtin_convertvector(shifted, Shorts);
    std::memcpy(to, &bits, sizeof bits);
    sum += shifted;
}

INLINE float sum_of_int16(Words sum) { return sum_of(__builtin_convertvector(Ints(sum << 10) >> 10, Vec)); }

INLINE Vec load_int32(const float* from) { return __builtin_convertvector(Ints(load(from)), Vec); }

// a[rows][depth], of int16, times codes [depth][columns], as int32 in c[rows][RUN].
INLINE void times_codes(const float* a, int rows, int depth, const uint32_t* codes, int width, int columns, float* c,
                        const uint32_t* next, float* spare) {
    const Prefetch ahead{next, next == codes ? 0 : depth * columns * width / 8};
    auto by = [&](auto* b) {
        constexpr int EACH = FIELDS<std::decay_t<decltype(*b)>>;
        if (rows <= 2 * TILE_ROWS) return gemm({a, rows}, depth / 2, b, columns, columns, c, RUN, false, ahead);
        for (int k = 0; k < depth / 2; ++k)  // many rows share the cost of unpacking
            for (int i = 0; i < columns; i += LANES)
                put(spare + k * columns + i, operand(b + k / EACH * columns + i, k % EACH));
        gemm({a, rows}, depth / 2, (const Codes<16>*)spare, columns, columns, c, RUN, false, ahead);
    };
    width == 2 ? by((const Codes<2>*)codes) : width == 4 ? by((const Codes<4>*)codes) : by((const Codes<8>*)codes);
}

struct HotForm {
    static constexpr bool CAUSAL = false;
    const HotPages& hot;
    const HotCode& code;

    struct Spare {
        float queries[QUERY_ROWS][RUN], weights[QUERY_ROWS][RUN];  // as int16
        float codes[PAGE * MAX_HEAD / 2];                          // as int16 too
        float steps[2][PAGE];
        float unit[QUERY_ROWS], offset[QUERY_ROWS];                  // which turn a dot product into a score in base 2
        float top[QUERY_ROWS], total[QUERY_ROWS], lift[QUERY_ROWS];  // of a page's weights
    };
    static_assert(sizeof(Spare) <= sizeof(Room::spare));

    int visible(const SealedSegment& s) const { return s.pages * PAGE; }

    void begin(const Task& task, Room& room) const {
        Spare& spare = *(Spare*)room.spare;
        const int size = hot.heads.size;
        const Half* matrix = (const Half*)code.from_queries + task.head * size * size;
        gemm({room.queries[0], task.rows}, size, matrix, size, size, room.scores[0], PAGE, false,
             {code.to_values + task.head * size * size, 2 * size * size});
        for (int r = 0; r < task.rows; ++r) {
            const float* q = room.scores[r];
            Vec most = splat(1e-30f);
            for (int i = 0; i < size; i += LANES) most = max(most, max(load(q + i), -load(q + i)));
            const float unit = max_of(most) / INT16_LIMIT;
            Words sum{};
            for (int i = 0; i < size; i += LANES)
                put_int16((int16_t*)spare.queries[r] + i, load(q + i) * (1 / unit), sum);
            spare.unit[r] = unit / LN_2,
            spare.offset[r] = sum_of_int16(sum) * centre_of(code.key_width) * spare.unit[r];
        }
    }

    void add_page(const SealedSegment& s, int page, const Task& task, Room& room, Sums* sums) const {
        Spare& spare = *(Spare*)room.spare;
        const int size = hot.heads.size;
        const HotSlab slab = hot_slab(hot, code, s.start + page, task.head);
        const HotSlab next = hot_slab(hot, code, s.start + min(page + 1, s.pages - 1), task.head);
        for (const char* line = (const char*)next.mean; line < (const char*)next.keys; line += 64)
            __builtin_prefetch(line);

        Vec largest = splat(1e-30f);
        for (int t = 0; t < PAGE; t += LANES) largest = max(largest, load(slab.value_steps + t));
        const float unit = max_of(largest) / INT16_LIMIT;  // a weight is at most 1, and takes its value's step along
        for (int t = 0; t < PAGE; t += LANES) {
            put(spare.steps[0] + t, load(slab.key_steps + t));
            put(spare.steps[1] + t, load(slab.value_steps + t) * (1 / unit));
        }

        times_codes(spare.queries[0], task.rows, size, slab.keys, code.key_width, PAGE, room.scores[0], next.keys,
                    spare.codes);
        for (int r = 0; r < task.rows; ++r) {
            Vec scores[PAGE / LANES], tops = splat(-INFINITY), bias{}, total{};
            Words sum{};
            for (int v = 0; v < PAGE / LANES; ++v) {
                const Vec dot = load_int32(room.scores[r] + v * LANES) * spare.unit[r] - spare.offset[r];
                scores[v] = dot * load(spare.steps[0] + v * LANES);
                if (!v && !page) scores[v] = lane_numbers() < SINKS ? splat(-INFINITY) : scores[v];
                tops = max(tops, scores[v]);
            }
            const float top = max_of(tops);
            for (int v = 0; v < PAGE / LANES; ++v) {
                const Vec weight = rough_exp2(scores[v] - top);
                total += weight;
                put_int16((int16_t*)spare.weights[r] + v * LANES, weight * load(spare.steps[1] + v * LANES), sum);
            }
            for (int i = 0; i < size; i += LANES) bias += load(room.queries[r] + i) * load(slab.mean + i);
            spare.top[r] = top * LN_2 + sum_of(bias), spare.total[r] = sum_of(total);
            spare.lift[r] = sum_of_int16(sum) * centre_of(code.value_width);
        }

        times_codes(spare.weights[0], task.rows, PAGE, slab.values, code.value_width, size, room.scores[0], next.values,
                    spare.codes);
        for (int r = 0; r < task.rows; ++r) {
            const bool higher = spare.top[r] > sums[r].top;
            const Vec fade = exp(splat(-fabsf(spare.top[r] - sums[r].top)));
            const Vec ours = higher ? fade : splat(1), theirs = higher ? splat(1) : fade, scale = theirs * unit;
            for (int i = 0; i < size; i += LANES) {
                const Vec mixed = load_int32(room.scores[r] + i) - spare.lift[r];
                put(sums[r].out + i, load(sums[r].out + i) * ours + mixed * scale);
            }
            sums[r].top = max(sums[r].top, spare.top[r]);
            sums[r].total = sums[r].total * ours[0] + spare.total[r] * theirs[0];
        }
    }

    // Takes the sums out of the values' basis, and adds the sinks.
    void end(const SealedSegment& s, const Task& task, Room& room, Sums* sums) const {
        const int size = hot.heads.size, width = width_of(hot.heads);
        for (int r = 0; r < task.rows; ++r)
            for (int i = 0; i < size; i += LANES) {
                put(room.scores[r] + i, load(sums[r].out + i));
                put(sums[r].out + i, load(code.mean + task.head * size + i) * sums[r].total);
            }
        gemm({room.scores[0], task.rows}, size, (const Half*)code.to_values + task.head * size * size, size, size,
             sums->out, sizeof(Sums) / sizeof(float), true);
        with_type(hot.heads.dtype, [&](auto type) {
            const auto* sinks = sinks_of<decltype(type)>(hot.heads, hot.arena, s.sinks, code.layer, task.head);
            for (int r = 0; r < task.rows; ++r) {
                Vec scores = splat(-INFINITY);
                for (int t = 0; t < SINKS; ++t) {
                    Vec dot{};
                    for (int i = 0; i < size; i += LANES)
                        dot += load(room.queries[r] + i) * load(sinks + t * width + i);
                    scores[t] = sum_of(dot);
                }
                const float top = max_of(scores);
                const Vec weights = exp(scores - top);
                for (int i = 0; i < size; i += LANES) {
                    Vec mixed{};
                    for (int t = 0; t < SINKS; ++t) mixed += weights[t] * load(sinks + (SINKS + t) * width + i);
                    put(room.scores[r] + i, mixed);
                }
                merge(sums[r], room.scores[r], top, sum_of(weights), size);
            }
        });
    }
};

void attend_hot(int, Rows q, HotPages hot, Worklist<SealedSegment> work, HotCode code, PartialAttention into) {
    attend(q, hot.heads, work, into, HotForm{hot, code});
}

}  // namespace
}  // namespace aquaserve
