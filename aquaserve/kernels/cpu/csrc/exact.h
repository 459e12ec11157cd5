// Exact pages and sinks. A slab is one KV head's share of a page: keys as [D][PAGE], then values as [PAGE][D].
#pragma once

#include "attention.h"

namespace aquaserve {
namespace {

INLINE int width_of(const Heads& heads) { return heads.kv * heads.size; }

template <class T>
INLINE T* slab_of(const ExactPages& pages, int entry, int layer, int head) {
    const int slab = layer * pages.heads.kv + head;
    const int block = pages.table[ptrdiff_t(entry) * pages.parts + slab / pages.slabs_per_block];
    return (T*)pages.arena[block] + ptrdiff_t(slab % pages.slabs_per_block) * 2 * PAGE * pages.heads.size;
}

void rotate_and_store(int, Rows q, Rows k, Rows v, const float* rope, ExactPages pages, Worklist<Segment> work,
                      int layer, Rows out) {
    const int kv = pages.heads.kv, size = pages.heads.size, half = size / 2, group = pages.heads.queries / kv;
    with_type(pages.heads.dtype, [&](auto type) {
        using T = decltype(type);
        // The tasks are attention's, so a slab is mostly written by the thread that will read it.
        parallel(*work.count * kv, [&](int task) {
            const Segment& segment = work.rows[*work.count - 1 - task / kv];
            const int head = task % kv;
            T* slab = slab_of<T>(pages, segment.entry + segment.position / PAGE - segment.first / PAGE, layer, head);
            for (int t = 0, at = segment.position % PAGE; t < segment.size; ++t, ++at) {
                const int row = segment.row + t;
                const float* angles = rope + ptrdiff_t(segment.position / PAGE) * size * PAGE + at;
                alignas(64) float cos[MAX_HEAD / 2], sin[MAX_HEAD / 2], turned[MAX_HEAD];
                for (int i = 0; i < half; ++i) cos[i] = angles[i * PAGE], sin[i] = angles[(half + i) * PAGE];
                auto rotate = [&](const float* x, float* to) __attribute__((always_inline)) {
                    for (int i = 0; i < half; i += LANES) {
                        const Vec a = load(x + i), b = load(x + half + i);
                        put(to + i, a * load(cos + i) - b * load(sin + i));
                        put(to + half + i, b * load(cos + i) + a * load(sin + i));
                    }
                };
                for (int h = head * group; h < (head + 1) * group; ++h) rotate(q[row] + h * size, out[row] + h * size);
                rotate(k[row] + head * size, turned);
                for (int i = 0; i < size; i += LANES) {
                    T key[LANES];
                    put(key, load(turned + i));
                    for (int lane = 0; lane < LANES; ++lane) slab[(i + lane) * PAGE + at] = key[lane];
                    put(slab + (PAGE + at) * size + i, load(v[row] + head * size + i));
                }
            }
        });
    });
}

// A head's sinks: their keys, and then their values, each C after the last.
template <class T>
INLINE T* sinks_of(const Heads& heads, const Arena& arena, int block, int layer, int head) {
    return (T*)arena[block] + ptrdiff_t(layer) * 2 * SINKS * width_of(heads) + head * heads.size;
}

template <class T>
void keep_sinks(const Heads& heads, const T* slab, T* sinks) {
    for (int t = 0, width = width_of(heads); t < SINKS; ++t)
        for (int i = 0; i < heads.size; ++i) {
            sinks[t * width + i] = slab[i * PAGE + t];
            sinks[(SINKS + t) * width + i] = slab[(PAGE + t) * heads.size + i];
        }
}

// Caps a row of scores, and hides those before the `first` that its query sees.
INLINE void cap_and_hide(float* scores, int columns, float softcap, int first) {
    for (int i = 0; softcap && i < columns; i += LANES) put(scores + i, soft_cap(load(scores + i), softcap));
    for (int i = 0; i < min(first, columns); ++i) scores[i] = UNSEEN;
}

// Turns a row of scores, of which the first `seen` count, into weights, and rescales the sums so far to match.
INLINE void softmax_step(float* scores, int seen, int columns, Sums& sums, int size) {
    Vec tops = splat(sums.top);
    for (int i = 0; i < columns; i += LANES) {
        if (i + LANES > seen) put(scores + i, lane_numbers() + i < seen ? load(scores + i) : splat(-INFINITY));
        tops = max(tops, load(scores + i));
    }
    const float top = max_of(tops);
    Vec total{};
    for (int i = 0; i < columns; i += LANES) {
        const Vec weight = exp(load(scores + i) - top);
        put(scores + i, weight);
        total += weight;
    }
    if (top > sums.top) {
        const Vec fade = exp(splat(sums.top - top));
        for (int i = 0; i < size; i += LANES) put(sums.out + i, load(sums.out + i) * fade);
        sums.top = top, sums.total *= fade[0];
    }
    sums.total += sum_of(total);
}

// What the forms that are read as slabs have in common.
struct SlabForm {
    void begin(const Task&, Room&) const {}
    template <class S>
    void end(const S&, const Task&, Room&, Sums*) const {}

    // Many rows share the cost of turning half of a slab into floats. `ahead` is what will be read next.
    template <class T>
    static void times(Left a, int depth, const T* b, int stride, int columns, float* c, ptrdiff_t c_stride,
                      bool accumulate, Prefetch ahead, Room& room) {
        if (std::is_same_v<T, float> || a.rows <= 2 * TILE_ROWS)
            return gemm(a, depth, b, stride, columns, c, c_stride, accumulate, ahead);
        for (int first = 0, wide; first < columns; first += wide) {
            wide = min(2 * PANEL, columns - first);
            for (int k = 0; k < depth; ++k)
                for (int i = 0; i < wide; i += LANES) put(room.spare + k * wide + i, load(b + k * stride + first + i));
            gemm(a, depth, room.spare, wide, wide, c + first, c_stride, accumulate, first ? Prefetch{} : ahead);
        }
    }

    // `next` will be read after `slab`, whose first `skipped` keys no query sees.
    template <class T>
    static void add_slab(const T* slab, const T* next, const Heads& heads, int page, int rows, Room& room, Sums* sums,
                         int skipped = 0) {
        const int size = heads.size;
        const T* values = slab + size * (PAGE + skipped);
        const int first = page * PAGE + skipped;
        const int keys = min(PAGE - skipped, room.reach[rows - 1] - first), columns = round_up(keys, PANEL);
        const int bytes = sizeof(T) * size;  // of a token's values
        for (int i = 0; i < size; i += RUN)
            times({room.queries.at(0, i), rows}, min(RUN, size - i), slab + i * PAGE + skipped, PAGE, columns,
                  room.scores[0], PAGE, i, {values + keys * i, int(sizeof(T)) * keys * min(RUN, size - i)}, room);
        for (int r = 0; r < rows; ++r) {
            cap_and_hide(room.scores[r], columns, heads.softcap, room.first[r] - first);
            softmax_step(room.scores[r], room.reach[r] - first, columns, sums[r], size);
        }
        times({room.scores[0], rows}, keys, values, size, size, sums->out, sizeof(Sums) / sizeof(float), true,
              {next, next == slab ? 0 : PAGE * bytes}, room);
    }
};

template <class T>
struct ExactForm : SlabForm {
    static constexpr bool CAUSAL = true;
    const ExactPages& pages;
    int layer;

    int position(const Segment& s) const { return s.position - s.first / PAGE * PAGE; }
    int visible(const Segment& s) const { return position(s) + 1; }
    void add_page(const Segment& s, int page, const Task& task, Room& room, Sums* sums) const {
        auto slab = [&](int p) { return slab_of<const T>(pages, s.entry + p, layer, task.head); };
        add_slab(slab(page), slab(min(page + 1, s.position / PAGE - s.first / PAGE)), pages.heads, page, task.rows,
                 room, sums, page ? 0 : s.first % PAGE);
    }
};

void attend_exact(int, Rows q, ExactPages pages, Worklist<Segment> work, int layer, PartialAttention into) {
    with_type(pages.heads.dtype,
              [&](auto type) { attend(q, pages.heads, work, into, ExactForm<decltype(type)>{{}, pages, layer}); });
}

}  // namespace
}  // namespace aquaserve
