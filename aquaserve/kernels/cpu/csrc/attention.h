// Attention, a page at a time with a running softmax. A *form* says how to read a page.
#pragma once

#include "gemm.h"

namespace aquaserve {
namespace {

constexpr int QUERY_ROWS = 96;       // queries that share a pass over the keys
constexpr int SPLIT_PAGES = 8;       // a lone token's context is cut into tasks of this many pages
constexpr float UNSEEN = -0x1p100f;  // as in layout.py
static_assert(MAX_HEAD <= 2 * RUN && PAGE == RUN);

// Some of a segment's queries of one KV head, on some pages. Row r is token r / G and query head r % G of the group.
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

// Rows as wide as a head, as a left operand for each run of them.
template <int ROWS>
struct HeadRows {
    float runs[MAX_HEAD / RUN][ROWS][RUN];
    INLINE float* at(int row, int i) { return runs[i / RUN][row] + i % RUN; }

    // c = these rows times b[size][columns], added to c if `accumulate`.
    template <class B>
    INLINE void times(int rows, int size, const B* b, int columns, float* c, ptrdiff_t c_stride,
                      bool accumulate = false, Prefetch ahead = {}) {
        for (int i = 0; i < size; i += RUN)
            gemm({at(0, i), rows}, min(RUN, size - i), b + i * columns, columns, columns, c, c_stride, accumulate || i,
                 i ? Prefetch{} : ahead);
    }
};

// The first key that a query sees, when both count from the same position.
INLINE int first_seen(const Heads& heads, int position) {
    return heads.window ? max(position - heads.window + 1, 0) : 0;
}

// A task's own memory.
struct Room {
    HeadRows<QUERY_ROWS> queries;  // times the softmax's scale
    float scores[QUERY_ROWS][PAGE];
    int first[QUERY_ROWS], reach[QUERY_ROWS];  // each row sees the keys from one, and before the other
    Sums sums[QUERY_ROWS];
    alignas(64) float spare[3 * PAGE * MAX_HEAD];  // the form's
};

INLINE Room& room_of_this_thread() { return *(Room*)workspace(Area::Private, sizeof(Room)); }

// A form has:
//   CAUSAL                                   each token sees one more key than the last, and `into` is overwritten
//   visible(segment)                         where the keys that its first token sees end
//   position(segment)                        that token's position. Both count from the start of page 0.
//   begin(task, room)                        is called once the queries are in the room
//   add_page(segment, page, task, room, sums)
//   end(segment, task, room, sums)           is called once, with the sums over all the pages, and the queries
template <class S, class Form>
void attend(Rows q, const Heads& heads, Worklist<S> work, PartialAttention into, const Form& form) {
    const int group = heads.queries / heads.kv, size = heads.size;
    int partials = 0;
    auto plan = [&](Task* tasks) {
        int count = partials = 0;
        for (int s = *work.count - 1; s >= 0; --s) {  // a prompt's longest tasks first
            const S& segment = work.rows[s];
            for (int row = 0; row < segment.size * group; row += QUERY_ROWS) {
                const int rows = min(QUERY_ROWS, segment.size * group - row);
                const int begin = first_seen(heads, form.position(segment)) / PAGE;
                const int end = ceil_div(form.visible(segment) + Form::CAUSAL * ((row + rows - 1) / group), PAGE);
                const int pages = end - begin;
                const int splits = segment.size == 1 ? ceil_div(pages, SPLIT_PAGES) : 1;
                for (int head = 0; head < heads.kv; ++head)
                    for (int i = 0; i < splits; ++i, ++count) {
                        const int first = begin + pages * i / splits, last = begin + pages * (i + 1) / splits;
                        const int partial = splits > 1 ? partials : -1;
                        if (tasks) tasks[count] = {s, head, row, rows, first, last, i ? 0 : splits, partial};
                        if (splits > 1) partials += rows;
                    }
            }
        }
        return count;
    };
    auto* tasks = (Task*)workspace(Area::Plan, sizeof(Task) * plan(nullptr));
    const int count = plan(tasks);
    auto* shared = (Sums*)workspace(Area::Shared, sizeof(Sums) * partials);

    auto each_row = [&](const Task& task, auto&& f) {  // f(row of the task, token of the segment, query head)
        for (int r = 0, token = task.first_row / group, head = task.first_row % group; r < task.rows; ++r) {
            f(r, token, task.head * group + head);
            if (++head == group) head = 0, ++token;
        }
    };
    auto load_queries = [&](const Task& task, Room& room) {
        const S& segment = work.rows[task.segment];
        each_row(task, [&](int r, int token, int head) {
            for (int i = 0; i < size; i += LANES)
                put(room.queries.at(r, i), load(q[segment.row + token] + head * size + i) * heads.scale);
            room.first[r] = first_seen(heads, form.position(segment) + token);
            room.reach[r] = form.visible(segment) + Form::CAUSAL * token;
        });
    };
    auto finish = [&](const Task& task, Room& room, Sums* sums) {
        const S& segment = work.rows[task.segment];
        form.end(segment, task, room, sums);
        each_row(task, [&](int r, int token, int head) {
            float *out = into.out[segment.row + token] + head * size, &lse = into.lse[segment.row + token][head];
            if (!Form::CAUSAL) merge(sums[r], out, lse, 1, size);
            for (int i = 0; i < size; i += LANES) put(out + i, load(sums[r].out + i) * (1 / sums[r].total));
            lse = sums[r].top + logf(sums[r].total);
        });
    };

    parallel(count, [&](int index) {
        const Task& task = tasks[index];
        Room& room = room_of_this_thread();
        Sums* sums = task.partial < 0 ? room.sums : shared + task.partial;
        for (int r = 0; r < task.rows; ++r) {
            for (int i = 0; i < size; i += LANES) put(sums[r].out + i, Vec{});
            sums[r].top = -INFINITY, sums[r].total = 0;
        }
        load_queries(task, room);
        form.begin(task, room);
        for (int page = task.first_page; page < task.last_page; ++page)
            form.add_page(work.rows[task.segment], page, task, room, sums);
        if (task.partial < 0) finish(task, room, sums);
    });

    if (!partials) return;
    for_rows(count, group * size, [&](int index) {
        const Task& task = tasks[index];
        if (task.splits < 2) return;
        Room& room = room_of_this_thread();
        Sums* sums = shared + task.partial;
        for (int i = task.rows; i < task.splits * task.rows; ++i)
            merge(sums[i % task.rows], sums[i].out, sums[i].top, sums[i].total, size);
        load_queries(task, room);
        finish(task, room, sums);
    });
}

}  // namespace
}  // namespace aquaserve
