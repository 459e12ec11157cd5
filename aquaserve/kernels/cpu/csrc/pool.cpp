#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>

namespace aquaserve {
namespace {

// Longer than the Python between two steps, so that workers sleep only when the engine is idle.
constexpr std::chrono::microseconds SPIN{1000};

// Waits a moment, and now and then offers the core to whatever else wants it.
void relax(unsigned spins) {
    if (spins % 256 == 255) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

constexpr int MOST_THREADS = 512;

// Tasks that nobody has claimed: the first in the low half, and the end in the high half.
struct alignas(64) Share {
    std::atomic<uint64_t> range{0};

    // Returns −1 if there is none.
    int claim(bool front) {
        for (uint64_t seen = range.load(std::memory_order_relaxed); uint32_t(seen) < seen >> 32;)
            if (range.compare_exchange_weak(seen, front ? seen + 1 : seen - (uint64_t(1) << 32)))
                return front ? uint32_t(seen) : (seen >> 32) - 1;
        return -1;
    }
};

// Each thread runs its own share of a job in order, and then takes from the ends of the others'. So it streams through
// memory, and a worker that is slow, asleep or without a core holds nobody up.
struct Pool {
    Share shares[MOST_THREADS];
    alignas(64) std::atomic<unsigned> job{0};
    std::atomic<int> size{1};
    void (*task)(void*,
                 int) = nullptr;  // these two are read only while holding a claim, which keeps the job from ending
    void* context = nullptr;
    alignas(64) std::atomic<int> finished{0};
    alignas(64) std::atomic<int> sleepers{0};
    std::mutex mutex;
    std::condition_variable wake;

    void drain(int own) noexcept {  // unwinding would take the stack from under the other threads
        const int threads = size.load(), visits = own ? std::min(threads, 8) : threads;  // or all would scan all
        int done = 0;
        for (int i = 0; i < visits; ++i)
            for (int index; (index = shares[(own + i) % threads].claim(!i)) >= 0; ++done) task(context, index);
        if (done) finished.fetch_add(done);
    }

    [[noreturn]] void work(int own) {
        using Clock = std::chrono::steady_clock;
        for (;;) {
            const unsigned seen = job.load();
            drain(own);
            const auto deadline = Clock::now() + SPIN;
            for (unsigned spins = 0; job.load() == seen; relax(spins++)) {
                if (spins % 256 != 255 || Clock::now() < deadline) continue;
                std::unique_lock lock(mutex);
                ++sleepers;
                wake.wait(lock, [&] { return job.load() != seen; });
                --sleepers;
            }
        }
    }
};

Pool& pool = *new Pool;  // never destroyed, since its threads outlive main

}  // namespace

void set_threads(int count) {
    while (pool.size < std::min(count, MOST_THREADS)) std::thread([own = pool.size++] { pool.work(own); }).detach();
}

int threads() { return pool.size; }

void run_tasks(int count, void (*task)(void*, int), void* context) {
    if (count <= 1 || pool.size == 1) {
        for (int i = 0; i < count; ++i) task(context, i);
        return;
    }
    pool.task = task, pool.context = context;
    pool.finished.store(0, std::memory_order_relaxed);
    const uint64_t threads = pool.size;
    auto start = [&](uint64_t thread) { return (thread * count + threads - 1) / threads; };
    for (uint64_t t = 0; t < threads; ++t)
        if (start(t) < start(t + 1))
            pool.shares[t].range.store(start(t + 1) << 32 | start(t), std::memory_order_release);
    ++pool.job;
    if (pool.sleepers.load()) {
        {
            std::lock_guard lock(pool.mutex);
        }
        pool.wake.notify_all();
    }
    pool.drain(0);
    for (unsigned spins = 0; pool.finished.load() < count;) relax(spins++);
}

void* workspace(Area area, size_t bytes) {
    struct alignas(64) Line {
        char bytes[64];
    };
    thread_local struct {
        std::unique_ptr<Line[]> data;
        size_t lines = 0;
    } areas[3];
    auto& held = areas[static_cast<int>(area)];
    if (const size_t lines = bytes / sizeof(Line) + 1; lines > held.lines) {
        held.data.reset(new Line[lines + lines / 4]);
        held.lines = lines + lines / 4;
    }
    return held.data.get();
}

}  // namespace aquaserve
