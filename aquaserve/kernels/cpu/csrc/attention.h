// Attention, a page at a time with a running softmax, and the exact pages that it reads.
#pragma once

#include "gemm.h"

namespace aquaserve {
namespace {

constexpr int MAX_HEAD = 128;     // a query is one run of a left operand
constexpr int QUERY_ROWS = 96;    // queries that share a pass over the keys
constexpr int SPLIT_PAGES = 4;    // a lone token's context is cut into tasks of this many pages
static_assert(MAX_HEAD <= RUN && PAGE == RUN);

// One KV head's share of a page: keys as [D][PAGE], then values as [PAGE][D].
template <class T>
struct Slab {
    const T* data;
    const T* next;  // what will be read after it
};

// Query row r of a segment and KV head is its token r / G with that head's r % G-th query head.
struct Task {
    int segment, head, first_row, rows, first_page, last_page;
    int splits;   // the number of tasks, from this one on, that share its rows; 0 if it isn't their first
    int partial;  // the row of the shared area that takes its results, or -1 if it isn't split
};

// Unnormalized attention of one query.
struct alignas(64) Sums {
    float out[MAX_HEAD], top, total;
};

// Adds `other`'s keys to `sums`.
INLINE void merge(Sums& sums, const float* out, float top, float total, int size) {
    const float both = max(sums.top, top), ours = expf(sums.top - both), theirs = expf(top - both);
    for (int i = 0; i < size; i += LANES) put(sums.out + i, load(sums.out + i) * ours + load(out + i) * theirs);
    sums.top = both, sums.total = sums.total * ours + total * theirs;
}

// Turns a row of scores, of which the first `seen` count, into weights, and rescales the sums so far to match.
INLINE void soften(float* scores, int seen, int columns, Sums& sums, int size) {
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

// `visible(segment)` is how many keys its first token sees, and each later token sees `growth` more.
// `fetch(segment, page, head, room)` gives a Slab, which it may build in `room`.
template <class S, class Visible, class Fetch>
void attend(Rows q, const Heads& heads, Worklist<S> work, int growth, bool merging, Partial into, Visible&& visible,
            Fetch&& fetch) {
    const int group = heads.queries / heads.kv, size = heads.size;
    int partials = 0;
    auto plan = [&](Task* tasks) {
        int count = partials = 0;
        for (int s = *work.count - 1; s >= 0; --s) {  // a prompt's longest tasks first
            const S& segment = work.rows[s];
            for (int row = 0; row < segment.size * group; row += QUERY_ROWS) {
                const int rows = min(QUERY_ROWS, segment.size * group - row);
                const int pages = ceil_div(visible(segment) + growth * ((row + rows - 1) / group), PAGE);
                const int splits = segment.size == 1 ? ceil_div(pages, SPLIT_PAGES) : 1;
                for (int head = 0; head < heads.kv; ++head)
                    for (int i = 0; i < splits; ++i, ++count, partials += splits > 1 ? rows : 0)
                        if (tasks)
                            tasks[count] = {s, head, row, rows, pages * i / splits, pages * (i + 1) / splits,
                                            i ? 0 : splits, splits > 1 ? partials : -1};
            }
        }
        return count;
    };
    auto* tasks = (Task*)workspace(Area::Plan, sizeof(Task) * plan(nullptr));
    const int count = plan(tasks);
    auto* shared = (Sums*)workspace(Area::Shared, sizeof(Sums) * partials);

    auto finish = [&](const Task& task, Sums* sums) {
        for (int r = 0; r < task.rows; ++r) {
            const int row = work.rows[task.segment].row + (task.first_row + r) / group;
            const int head = task.head * group + (task.first_row + r) % group;
            float *out = into.out[row] + head * size, &lse = into.lse[row][head];
            if (merging) merge(sums[r], out, lse, 1, size);
            for (int i = 0; i < size; i += LANES) put(out + i, load(sums[r].out + i) * (1 / sums[r].total));
            lse = sums[r].top + logf(sums[r].total);
        }
    };

    parallel(count, [&](int index) {
        struct Room {
            float queries[QUERY_ROWS][RUN], scores[QUERY_ROWS][PAGE], slab[2 * PAGE * MAX_HEAD];
            Sums sums[QUERY_ROWS];
        }& room = *(Room*)workspace(Area::Private, sizeof(Room));
        const Task& task = tasks[index];
        const S& segment = work.rows[task.segment];
        Sums* sums = task.partial < 0 ? room.sums : shared + task.partial;
        int reach[QUERY_ROWS];
        for (int r = 0; r < task.rows; ++r) {
            const int token = (task.first_row + r) / group, head = task.head * group + (task.first_row + r) % group;
            for (int i = 0; i < size; i += LANES) {
                put(room.queries[r] + i, load(q[segment.row + token] + head * size + i) * heads.scale);
                put(sums[r].out + i, Vec{});
            }
            sums[r].top = -INFINITY, sums[r].total = 0;
            reach[r] = visible(segment) + growth * token;
        }
        for (int page = task.first_page; page < task.last_page; ++page) {
            const auto slab = fetch(segment, page, task.head, room.slab);
            const auto* values = slab.data + size * PAGE;
            const int keys = min(PAGE, reach[task.rows - 1] - page * PAGE), columns = round_up(keys, PANEL);
            gemm({room.queries[0], task.rows}, size, slab.data, PAGE, columns, room.scores[0], PAGE, false,
                 (const char*)values - (const char*)slab.data);
            for (int r = 0; r < task.rows; ++r) soften(room.scores[r], reach[r] - page * PAGE, columns, sums[r], size);
            gemm({room.scores[0], task.rows}, keys, values, size, size, sums->out, sizeof(Sums) / sizeof(float), true,
                 (const char*)slab.next - (const char*)values);
        }
        if (task.partial < 0) finish(task, sums);
    });

    if (!partials) return;
    for_rows(count, group * size, [&](int index) {
        const Task& task = tasks[index];
        if (task.splits < 2) return;
        Sums* sums = shared + task.partial;
        for (int i = task.rows; i < task.splits * task.rows; ++i)
            merge(sums[i % task.rows], sums[i].out, sums[i].top, sums[i].total, size);
        finish(task, sums);
    });
}

template <class T>
INLINE T* slab_of(const ExactPages& pages, int entry, int layer, int head) {
    const int slab = layer * pages.heads.kv + head;
    const int block = pages.table[ptrdiff_t(entry) * pages.parts + slab / pages.slabs_per_block];
    return (T*)pages.arena[block] + ptrdiff_t(slab % pages.slabs_per_block) * 2 * PAGE * pages.heads.size;
}

void store(int, Rows k, Rows v, ExactPages pages, Worklist<Segment> work, int layer) {
    const int kv = pages.heads.kv, size = pages.heads.size;
    int tokens = 0;
    for (int s = 0; s < *work.count; ++s) tokens += work.rows[s].size;
    if (!tokens) return;
    with_type(pages.heads.dtype, [&](auto type) {
        using T = decltype(type);
        for_rows(*work.count * kv, 8 * size * ceil_div(tokens, *work.count), [&](int task) {
            const Segment& segment = work.rows[task / kv];
            const int head = task % kv;
            T* slab = slab_of<T>(pages, segment.entry + segment.position / PAGE - segment.first, layer, head);
            for (int t = 0, at = segment.position % PAGE; t < segment.size; ++t, ++at)
                for (int i = 0; i < size; i += LANES) {
                    T key[LANES];
                    put(key, load(k[segment.row + t] + head * size + i));
                    for (int lane = 0; lane < LANES; ++lane) slab[(i + lane) * PAGE + at] = key[lane];
                    put(slab + (PAGE + at) * size + i, load(v[segment.row + t] + head * size + i));
                }
        });
    });
}

void attend_exact(int, Rows q, ExactPages pages, Worklist<Segment> work, int layer, Partial into) {
    with_type(pages.heads.dtype, [&](auto type) {
        using T = decltype(type);
        attend(q, pages.heads, work, 1, false, into, [](const Segment& s) { return s.position + 1 - s.first * PAGE; },
               [&](const Segment& s, int page, int head, float*) {
                   const int next = min(page + 1, s.position / PAGE - s.first);
                   return Slab<T>{slab_of<T>(pages, s.entry + page, layer, head),
                                  slab_of<T>(pages, s.entry + next, layer, head)};
               });
    });
}

}  // namespace
}  // namespace aquaserve
