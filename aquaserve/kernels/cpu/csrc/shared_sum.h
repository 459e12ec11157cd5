// All-reduce between the processes of one machine, through memory that they all map.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <thread>

namespace aquaserve {

// In each round a worker posts a piece of its values, waits for the others' pieces, and adds them all in the order of
// their ranks. Two slots are enough: once all have posted round n + 1, nobody still reads round n.
class SharedSum {
    static constexpr size_t PIECE = 1 << 15;  // values, which stay in a core's cache

    struct alignas(64) Header {
        std::atomic<uint8_t> abandoned;  // the first byte, which anyone may set to end every wait
    };
    struct Mailbox {
        alignas(64) std::atomic<uint64_t> posted;  // rounds
        alignas(64) float slots[2][PIECE];
    };

    Header* header;
    Mailbox* mailboxes;
    int rank, workers;

    // Spins at first, since waking from sleep takes longer than most waits.
    void await(const Mailbox& mailbox, uint64_t round) const {
        using namespace std::chrono;
        for (const auto start = steady_clock::now(); mailbox.posted.load(std::memory_order_acquire) < round;) {
            if (header->abandoned.load()) throw std::runtime_error("another worker has ended");
            if (const nanoseconds waited = steady_clock::now() - start; waited < 2ms)
                std::this_thread::yield();
            else
                std::this_thread::sleep_for(std::min<nanoseconds>(waited / 32, 2ms));
        }
    }

   public:
    static size_t bytes(int workers) { return sizeof(Header) + workers * sizeof(Mailbox); }

    // `memory` starts as zeros.
    SharedSum(void* memory, int rank, int workers)
        : header(static_cast<Header*>(memory)),
          mailboxes(reinterpret_cast<Mailbox*>(header + 1)),
          rank(rank),
          workers(workers) {}

    void operator()(float* x, size_t count) const {
        Mailbox& own = mailboxes[rank];
        for (size_t size; (size = std::min(count, PIECE)); x += size, count -= size) {
            const uint64_t round = own.posted.load(std::memory_order_relaxed) + 1;
            std::memcpy(own.slots[round % 2], x, size * sizeof(float));
            own.posted.store(round, std::memory_order_release);
            for (int worker = 0; worker < workers; ++worker) {
                await(mailboxes[worker], round);
                const float* piece = mailboxes[worker].slots[round % 2];
                if (worker)
                    for (size_t i = 0; i < size; ++i) x[i] += piece[i];
                else
                    std::memcpy(x, piece, size * sizeof(float));
            }
        }
    }
};

}  // namespace aquaserve
