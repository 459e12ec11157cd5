// Making hot copies and attending to them.
//
// Queries and softmax weights are rounded to 16-bit integers, which is far finer than any code. Both of attention's
// products are then integer dot products on the codes as they lie, unpacked in registers by a shift and a mask.
#pragma once

#include "bands.h"
#include "exact.h"

namespace aquaserve {
namespace {

constexpr float INT16_LIMIT = 32767;  // times 255, MAX_HEAD times over, it still fits an int32
constexpr float LN_2 = 0.69314718f;

// The parts of one head's share of a hot copy. layout.HotCode describes them.
struct HotSlab {
    Half *mean, *key_steps, *value_steps;
    Bands keys, values;
};

INLINE HotSlab hot_slab(const HotPages& hot, const HotCode& code, int entry, int head) {
    const int block = hot.table[ptrdiff_t(entry) * hot.parts + code.places[2 * head]], size = hot.heads.size;
    Half* mean = (Half*)(hot.arena[block] + code.places[2 * head + 1]);
    const int count = size / BAND;
    const Bands keys{(uint32_t*)(mean + size + 2 * PAGE), code.key_widths + head * count, count};
    return {mean, mean + size, mean + size + PAGE, keys, {keys.end(), code.value_widths + head * count, count}};
}

INLINE Vec square(Vec x) { return x * x; }

// Stores the steps for tokens with these sums of squares and these largest squares, and returns their inverses.
INLINE Vec keep_steps(Vec squares, Vec largest, int size, float reach, Half* steps) {
    squares = max(squares / float(size), largest / (reach * reach));
    for (int lane = 0; lane < LANES; ++lane) squares[lane] = sqrtf(squares[lane]);
    put(steps, min(squares, splat(65504.f)));
    return 1 / max(load(steps), splat(1e-30f));
}

template <class T>
void encode_head(const T* slab, const HotSlab& to, const HotCode& code, int head, int size, int sinks) {
    auto* x = (float (*)[RUN])workspace(Area::Private, sizeof(float) * 2 * PAGE * MAX_HEAD);
    auto* z = x + MAX_HEAD;

    for (int i = 0; i < size; ++i) {
        Vec sum{};
        for (int t = 0; t < PAGE; t += LANES) sum += lane_numbers() + t < sinks ? Vec{} : load(slab + i * PAGE + t);
        put(to.mean + i, splat(min(max(sum_of(sum) / (PAGE - sinks), -65504.f), 65504.f)), 1);
        const float mean = load_one(to.mean + i);
        for (int t = 0; t < PAGE; t += LANES)
            put(x[i] + t, lane_numbers() + t < sinks ? Vec{} : load(slab + i * PAGE + t) - mean);
    }
    gemm({code.from_keys + head * size * round_up(size, RUN), size}, size, x[0], RUN, PAGE, z[0], RUN);
    for (int t = 0; t < PAGE; t += LANES) {
        Vec squares{}, largest{};
        for (int i = 0; i < size; ++i) {
            const Vec own = square(load(z[i] + t) * code.key_steps[head * size + i]);
            squares += own, largest = max(largest, own);
        }
        const Vec inverse = keep_steps(squares, largest, size, code.reach, to.key_steps + t);
        for (int i = 0; i < size; ++i) put(z[i] + t, load(z[i] + t) * inverse);
    }
    to.keys.each([&](int first, int width, uint32_t* words) { pack_codes(z[first], RUN, BAND, PAGE, width, words); });

    auto& values = *(HeadRows<PAGE>*)x;
    float* const turned = z[0];  // [PAGE][size]
    for (int t = 0; t < PAGE; ++t)
        for (int i = 0; i < size; i += LANES)
            put(values.at(t, i),
                t < sinks ? Vec{} : load(slab + (PAGE + t) * size + i) - load(code.mean + head * size + i));
    values.times(PAGE, size, (const Half*)code.from_values + head * size * size, size, turned, size);
    for (int t = 0; t < PAGE; t += LANES) {
        Vec squares, largest;
        for (int lane = 0; lane < LANES; ++lane) {
            Vec sum{}, most{};
            for (int i = 0; i < size; i += LANES) {
                const Vec own = square(load(turned + (t + lane) * size + i) * load(code.value_steps + head * size + i));
                sum += own, most = max(most, own);
            }
            squares[lane] = sum_of(sum), largest[lane] = max_of(most);
        }
        const Vec inverse = keep_steps(squares, largest, size, code.reach, to.value_steps + t);
        for (int lane = 0; lane < LANES; ++lane)
            for (float *at = turned + (t + lane) * size, *end = at + size; at < end; at += LANES)
                put(at, load(at) * inverse[lane]);
    }
    to.values.each(
        [&](int first, int width, uint32_t* words) { pack_codes(turned + first, size, PAGE, BAND, width, words); });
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
    const Words shifted = Words(x + TO_INTEGER);
    const Shorts bits = __builtin_convertvector(shifted, Shorts);
    std::memcpy(to, &bits, sizeof bits);
    sum += shifted;
}

INLINE float sum_of_int16(Words sum) { return sum_of(__builtin_convertvector(Ints(sum << 10) >> 10, Vec)); }

struct HotForm {
    static constexpr bool CAUSAL = false;
    const HotPages& hot;
    const HotCode& code;

    struct Spare {
        float queries[QUERY_ROWS][RUN], weights[QUERY_ROWS][RUN];  // as int16
        float codes[PAGE * MAX_HEAD / 2];                          // as int16 too
        float steps[2][PAGE];
        float wide[QUERY_ROWS][MAX_HEAD];                            // a product as wide as a head
        float unit[QUERY_ROWS], offset[QUERY_ROWS];                  // which turn a dot product into a score in base 2
        float top[QUERY_ROWS], total[QUERY_ROWS], lift[QUERY_ROWS];  // of a page's weights
    };
    static_assert(sizeof(Spare) <= sizeof(Room::spare));

    int position(const SealedSegment& s) const { return s.position; }
    int visible(const SealedSegment& s) const { return s.keys; }

    void begin(const Task& task, Room& room) const {
        Spare& spare = *(Spare*)room.spare;
        const int size = hot.heads.size;
        const Half* matrix = (const Half*)code.from_queries + task.head * size * size;
        room.queries.times(task.rows, size, matrix, size, spare.wide[0], MAX_HEAD, false,
                           {code.to_values + task.head * size * size, 2 * size * size});
        for (int r = 0; r < task.rows; ++r) {
            const float* q = spare.wide[r];
            Vec most = splat(1e-30f);
            for (int i = 0; i < size; i += LANES) most = max(most, max(load(q + i), -load(q + i)));
            const float unit = max_of(most) / INT16_LIMIT;
            Vec offset{};
            for (int i = 0; i < size; i += LANES) {
                Words rounded{};
                put_int16((int16_t*)spare.queries[r] + i, load(q + i) * (1 / unit), rounded);
                offset += (Vec(rounded) - TO_INTEGER) * centre_of(code.key_widths[(task.head * size + i) / BAND]);
            }
            spare.unit[r] = unit / LN_2, spare.offset[r] = sum_of(offset) * spare.unit[r];
        }
    }

    void add_page(const SealedSegment& s, int page, const Task& task, Room& room, Sums* sums) const {
        Spare& spare = *(Spare*)room.spare;
        const int size = hot.heads.size;
        const HotSlab slab = hot_slab(hot, code, s.start + page, task.head);
        const HotSlab next = hot_slab(hot, code, s.start + min(page + 1, (s.keys - 1) / PAGE), task.head);
        for (const char* line = (const char*)next.mean; line < (const char*)next.keys.words; line += 64)
            __builtin_prefetch(line);

        Vec largest = splat(1e-30f);
        for (int t = 0; t < PAGE; t += LANES) largest = max(largest, load(slab.value_steps + t));
        const float unit = max_of(largest) / INT16_LIMIT;  // a weight is at most 1, and takes its value's step along
        for (int t = 0; t < PAGE; t += LANES) {
            put(spare.steps[0] + t, load(slab.key_steps + t));
            put(spare.steps[1] + t, load(slab.value_steps + t) * (1 / unit));
        }

        times_keys(spare.queries[0], task.rows, slab.keys, room.scores[0], next.keys.words, spare.codes);
        const int seen = s.keys - page * PAGE;
        for (int r = 0; r < task.rows; ++r) {
            Vec scores[PAGE / LANES], tops = splat(-INFINITY), bias{}, total{};
            Words sum{};
            for (int i = 0; i < size; i += LANES) bias += load(room.queries.at(r, i)) * load(slab.mean + i);
            float mean_score = sum_of(bias);  // which all the page's keys share
            for (int v = 0; v < PAGE / LANES; ++v) {
                const Vec dot = load_int32(room.scores[r] + v * LANES) * spare.unit[r] - spare.offset[r];
                scores[v] = dot * load(spare.steps[0] + v * LANES);
            }
            if (const float cap = hot.heads.softcap) {
                for (Vec& score : scores) score = soft_cap(score + mean_score / LN_2, cap / LN_2);
                mean_score = 0;
            }
            if (const int hidden = room.first[r] - page * PAGE; hidden > 0)
                for (int v = 0; v < PAGE / LANES; ++v)
                    scores[v] = lane_numbers() + v * LANES < hidden ? splat(UNSEEN) : scores[v];
            for (int v = 0; v < PAGE / LANES; ++v) {
                if (v * LANES >= seen) scores[v] = splat(-INFINITY);
                if (!v && !page) scores[v] = lane_numbers() < SINKS ? splat(-INFINITY) : scores[v];
                tops = max(tops, scores[v]);
            }
            const float top = max_of(tops);
            for (int v = 0; v < PAGE / LANES; ++v) {
                const Vec weight = rough_exp2(scores[v] - top);
                total += weight;
                put_int16((int16_t*)spare.weights[r] + v * LANES, weight * load(spare.steps[1] + v * LANES), sum);
            }
            spare.top[r] = top * LN_2 + mean_score, spare.total[r] = sum_of(total);
            spare.lift[r] = sum_of_int16(sum);
        }

        times_values(spare.weights[0], task.rows, slab.values, spare.wide[0], next.values.words, spare.codes);
        for (int r = 0; r < task.rows; ++r) {
            const bool higher = spare.top[r] > sums[r].top;
            const Vec fade = exp(splat(-fabsf(spare.top[r] - sums[r].top)));
            const Vec ours = higher ? fade : splat(1), theirs = higher ? splat(1) : fade, scale = theirs * unit;
            for (int i = 0; i < size; i += LANES) {
                const Vec mixed =
                    load_int32(spare.wide[r] + i) - spare.lift[r] * centre_of(slab.values.widths[i / BAND]);
                put(sums[r].out + i, load(sums[r].out + i) * ours + mixed * scale);
            }
            sums[r].top = max(sums[r].top, spare.top[r]);
            sums[r].total = sums[r].total * ours[0] + spare.total[r] * theirs[0];
        }
    }

    // Takes the sums out of the values' basis, and adds the sinks.
    void end(const SealedSegment& s, const Task& task, Room& room, Sums* sums) const {
        const int size = hot.heads.size, width = width_of(hot.heads);
        auto& mixes = *(HeadRows<QUERY_ROWS>*)room.spare;
        for (int r = 0; r < task.rows; ++r)
            for (int i = 0; i < size; i += LANES) {
                put(mixes.at(r, i), load(sums[r].out + i));
                put(sums[r].out + i, load(code.mean + task.head * size + i) * sums[r].total);
            }
        mixes.times(task.rows, size, (const Half*)code.to_values + task.head * size * size, size, sums->out,
                    sizeof(Sums) / sizeof(float), true);
        with_type(hot.heads.dtype, [&](auto type) {
            const auto* sinks = sinks_of<decltype(type)>(hot.heads, hot.arena, s.sinks, code.layer, task.head);
            for (int r = 0; r < task.rows && room.first[r] < SINKS; ++r) {
                Vec scores{};
                for (int t = 0; t < SINKS; ++t) {
                    Vec dot{};
                    for (int i = 0; i < size; i += LANES)
                        dot += load(room.queries.at(r, i)) * load(sinks + t * width + i);
                    scores[t] = sum_of(dot);
                }
                if (hot.heads.softcap) scores = soft_cap(scores, hot.heads.softcap);
                scores = lane_numbers() >= room.first[r] && lane_numbers() < SINKS ? scores : splat(-INFINITY);
                const float top = max_of(scores);
                const Vec weights = exp(scores - top);
                for (int i = 0; i < size; i += LANES) {
                    Vec mixed{};
                    for (int t = 0; t < SINKS; ++t) mixed += weights[t] * load(sinks + (SINKS + t) * width + i);
                    put(room.spare + i, mixed);
                }
                merge(sums[r], room.spare, top, sum_of(weights), size);
            }
        });
    }
};

void attend_hot(int, Rows q, HotPages hot, Worklist<SealedSegment> work, HotCode code, PartialAttention into) {
    attend(q, hot.heads, work, into, HotForm{hot, code});
}

}  // namespace
}  // namespace aquaserve
