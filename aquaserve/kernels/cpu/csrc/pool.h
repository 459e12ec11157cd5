// The one thread pool, and each thread's working memory.
#pragma once

#include <cstddef>

namespace aquaserve {

void set_threads(int count);  // only grows the pool
int threads();

// Calls task(context, i) for each i below count, and returns when all are done. One caller at a time; no nesting.
void run_tasks(int count, void (*task)(void*, int), void* context);

template <class F>
void parallel(int count, F&& f) {
    run_tasks(count, [](void* context, int i) { (*static_cast<F*>(context))(i); }, &f);
}

// An operation keeps what its tasks share in Plan and Shared, and each task has Private to itself.
enum class Area { Plan, Shared, Private };

// The calling thread's memory for `area`, aligned to a cache line. It may move, and lose its contents, on each call.
void* workspace(Area area, size_t bytes);

}  // namespace aquaserve
