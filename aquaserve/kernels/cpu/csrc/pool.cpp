#include "pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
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

// Tasks are claimed, never assigned, so a worker that is asleep or has lost its core holds nobody up.
struct Pool {
    alignas(64) std::atomic<int> unclaimed{0};
    int count = 0;  // these three are read only while holding a claim, which keeps the job from ending
    void (*task)(void*, int) = nullptr;
    void* context = nullptr;
    alignas(64) std::atomic<int> finished{0};
    alignas(64) std::atomic<int> sleepers{0};
    int size = 1;
    std::mutex mutex;
    std::condition_variable wake;

    bool drain() {
        int done = 0;
        for (int left = unclaimed.load(); left > 0;) {
            if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
            task(context, count - left);
            ++done;
            left = unclaimed.load();
        }
        if (done) finished.fetch_add(done);
        return done;
    }

    [[noreturn]] void work() {
        using Clock = std::chrono::steady_clock;
        for (;;) {
            const auto deadline = Clock::now() + SPIN;
            for (unsigned spins = 0; !drain(); relax(spins++)) {
                if (spins % 256 != 255 || Clock::now() < deadline) continue;
                std::unique_lock lock(mutex);
                ++sleepers;
                if (unclaimed.load() <= 0) wake.wait(lock);
                --sleepers;
                break;
            }
        }
    }
};

Pool& pool = *new Pool;  // never destroyed, since its threads outlive main

}  // namespace

void set_threads(int count) {
    for (; pool.size < count; ++pool.size) std::thread([] { pool.work(); }).detach();
}

int threads() { return pool.size; }

void run_tasks(int count, void (*task)(void*, int), void* context) {
    if (count <= 1 || pool.size == 1) {
        for (int i = 0; i < count; ++i) task(context, i);
        return;
    }
    pool.count = count, pool.task = task, pool.context = context;
    pool.finished.store(0, std::memory_order_relaxed);
    pool.unclaimed.store(count);
    if (pool.sleepers.load()) {
        {
            std::lock_guard lock(pool.mutex);
        }
        pool.wake.notify_all();
    }
    pool.drain();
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
