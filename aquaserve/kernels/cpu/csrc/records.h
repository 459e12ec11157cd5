// Encoding records, rebuilding them and attending to them. A task takes one strip: PANEL tokens of a page.
#pragma once

#include "exact.h"
#include "integer.h"

namespace aquaserve {
namespace {

constexpr int STRIPS = PAGE / PANEL;

INLINE Line* state_of(const Records& records, int slot, int strip) {
    return (Line*)records.scratch + (ptrdiff_t(slot) * STRIPS + strip) * 2 * width_of(records.heads);
}

// A strip's points from codes of up to 4 bits, whose whole grid fits in two registers.
INLINE void look_up(const uint8_t* stream, int bits, const float* grid, float* points) {
    const Vec low = load(grid), high = load(grid + LANES);
    const Ints shifts = (lane_numbers() & 7) * bits + 32 - 8 * bits;
    for (int t = 0; t < PANEL; t += LANES) {
        int32_t first, last;  // the words that end with the first eight codes and with the last eight
        std::memcpy(&first, stream + bits - 4, 4);
        std::memcpy(&last, (stream += bits * LANES / 8) - 4, 4);
        const Ints words = lane_numbers() < 8 ? Ints{} + first : Ints{} + last;
        put(points + t, pick(low, high, words >> shifts & ((1 << bits) - 1)));
    }
}

// Adds the residual that a record holds to `guess`, and makes that the state. The encoder ends with this too, so the
// two can't drift apart.
void correct(const Code& code, const uint8_t* record, int strip, const Line* guess, Line* points, Line* state) {
    const int size = code.group_size;
    for (int g = 0; g < code.groups; ++g) {
        const int bits = code.widths[g];
        const float* grid = code.grids + (size << bits);
        const uint8_t* stream = record + code.starts[g] + strip * bits * (PANEL / 8);
        __builtin_prefetch(stream + 512);
        if (LANES >= 8 && size == 1 && bits <= 4) {
            look_up(stream, bits, grid, points[g]);
            continue;
        }
        for (int t = 0; t < PANEL; t += 8) {
            // Eight codes fill `bits` bytes. The word that ends with them never passes the record's end.
            uint64_t codes;
            std::memcpy(&codes, (stream += bits) - 8, 8);
            codes >>= 64 - 8 * bits;
            if (size == 1)
                for (int i = 0; i < 8; ++i, codes >>= bits) points[g][t + i] = grid[codes & ((1 << bits) - 1)];
            else
                for (int i = 0; i < 8; ++i, codes >>= bits)
                    for (int j = 0; j < size; ++j)
                        points[g * size + j][t + i] = grid[(codes & ((1 << bits) - 1)) * size + j];
        }
    }
    multiply(code.synthesize, points, points, state, (const Half*)(record + code.offset) + strip * PANEL, guess);
}

// Writes the scales and codes of `z`, a strip's analysed residuals.
void quantize(const Code& code, Line* z, uint8_t* record, int strip) {
    const int size = code.group_size, count = code.groups * size;
    Half* scales = (Half*)(record + code.offset) + strip * PANEL;
    for (int t = 0; t < PANEL; t += LANES) {
        Vec rms{};
        for (int n = 0; n < count; ++n) rms += load(z[n] + t) * load(z[n] + t);
        for (int lane = 0; lane < LANES; ++lane) rms[lane] = sqrtf(rms[lane] / max(count, 1));
        put(scales + t, min(rms, splat(65504.f)));
        const Vec inverse = 1 / max(load(scales + t), splat(1e-30f));
        for (int n = 0; n < count; ++n) put(z[n] + t, load(z[n] + t) * inverse);
    }
    for (int g = 0; g < code.groups; ++g) {
        const int bits = code.widths[g];
        const float* grid = code.grids + (size << bits);
        Vec least[PANEL / LANES];
        Ints nearest[PANEL / LANES] = {};
        for (Vec& v : least) v = splat(INFINITY);
        for (int point = 0; point < 1 << bits; ++point)
            for (int v = 0; v < PANEL / LANES; ++v) {
                Vec distance{};
                for (int j = 0; j < size; ++j) {
                    const Vec gap = load(z[g * size + j] + v * LANES) - grid[point * size + j];
                    distance += gap * gap;
                }
                nearest[v] = distance < least[v] ? Ints{} + point : nearest[v];
                least[v] = min(distance, least[v]);
            }
        uint8_t* stream = record + code.starts[g] + strip * bits * (PANEL / 8);
        for (int t = 0; t < PANEL; t += 8) {
            uint64_t codes = 0;
            for (int i = t + 7; i >= t; --i) codes = codes << bits | nearest[i / LANES][i % LANES];
            for (int i = 0; i < bits; ++i, codes >>= 8) *stream++ = uint8_t(codes);
        }
    }
}

void rebuild(int, Records records, Worklist<RebuildItem> work, LayerCode code) {
    const int width = width_of(records.heads);
    parallel(*work.count * STRIPS, [&](int task) {
        const RebuildItem& page = work.rows[task / STRIPS];
        const int strip = task % STRIPS;
        Line *guess = (Line*)workspace(Area::Private, sizeof(Line) * 2 * width), *spare = guess + width;
        Line* state = state_of(records, page.slot, strip);
        for (int half = 0; half < 2; ++half) {
            const Code& part = half ? code.values : code.keys;
            multiply(part.predict, state, spare, guess);
            correct(part, records.arena[page.block], strip, guess, spare, state + half * width);
        }
    });
}

// A strip's keys, with RoPE undone, and then its values, as x[2C]. Page 0's sinks are copied to their own block.
template <class T>
void gather(const Records& records, const EncodeItem& seal, int strip, int layer, const ExactPages& source,
            int source_layer, Line* x) {
    const int size = records.heads.size, half = size / 2, width = width_of(records.heads), first = strip * PANEL;
    const float* rope = records.rope + ptrdiff_t(seal.page) * size * PAGE + first;
    for (int head = 0; head < records.heads.kv; ++head) {
        const T* slab = slab_of<T>(source, seal.entry, source_layer, head);
        const T *keys = slab + first, *values = slab + (PAGE + first) * size;
        Line* to = x + head * size;
        for (int i = 0; i < half; ++i)
            for (int t = 0; t < PANEL; t += LANES) {
                const Vec a = load(keys + i * PAGE + t), b = load(keys + (half + i) * PAGE + t);
                const Vec cos = load(rope + i * PAGE + t), sin = load(rope + (half + i) * PAGE + t);
                put(to[i] + t, a * cos + b * sin);
                put(to[half + i] + t, b * cos - a * sin);
            }
        for (int t = 0; t < PANEL; ++t)
            for (int i = 0; i < size; i += LANES) {
                const Vec value = load(values + t * size + i);
                for (int lane = 0; lane < LANES; ++lane) to[width + i + lane][t] = value[lane];
            }
        if (!seal.page && !strip && seal.sinks >= 0)
            keep_sinks(records.heads, slab, sinks_of<T>(records.heads, records.arena, seal.sinks, layer, head));
    }
}

void encode(int, Records records, Worklist<EncodeItem> work, LayerCode code, ExactPages source, int source_layer) {
    const int width = width_of(records.heads);
    parallel(*work.count * STRIPS, [&](int task) {
        const EncodeItem& seal = work.rows[task / STRIPS];
        const int strip = task % STRIPS;
        Line* guess = (Line*)workspace(Area::Private, sizeof(Line) * 4 * width);
        Line *z = guess + width, *x = z + width, *state = state_of(records, seal.slot, strip);
        with_type(records.heads.dtype, [&](auto type) {
            gather<decltype(type)>(records, seal, strip, code.layer, source, source_layer, x);
        });
        const int sinks = seal.page || strip ? 0 : SINKS;
        for (int half = 0; half < 2; ++half, x += width) {
            const Code& part = half ? code.values : code.keys;
            multiply(part.predict, state, z, guess);
            for (int c = 0; c < width; ++c)
                for (int t = 0; t < PANEL; t += LANES) {
                    const Vec centred = lane_numbers() + t < sinks ? Vec{} : load(x[c] + t) - part.mean[c];
                    put(x[c] + t, centred - load(guess[c] + t));
                }
            gemm({part.analyse, part.groups * part.group_size}, width, x[0], PANEL, PANEL, z[0], PANEL);
            quantize(part, z, records.arena[seal.block], strip);
            correct(part, records.arena[seal.block], strip, guess, z, state + half * width);
        }
    });
}

// Turns one head's part of a slot into the slab that an exact page would have held.
template <class T>
void expand_head(const Records& records, const LayerCode& code, int slot, int page, int head, T* slab) {
    const int size = records.heads.size, half = size / 2, width = width_of(records.heads);
    const float *rope = records.rope + ptrdiff_t(page) * size * PAGE, *mean = code.keys.mean + head * size;
    T* values = slab + size * PAGE;
    for (int first = 0; first < PAGE; first += PANEL) {
        const Line* state = state_of(records, slot, first / PANEL) + head * size;
        for (int i = 0; i < half; ++i)
            for (int t = 0; t < PANEL; t += LANES) {
                const int low = i * PAGE + first + t, high = low + half * PAGE;
                const Vec a = load(state[i] + t) + mean[i], b = load(state[half + i] + t) + mean[half + i];
                put(slab + low, a * load(rope + low) - b * load(rope + high));
                put(slab + high, b * load(rope + low) + a * load(rope + high));
            }
        for (int i = 0; i < size; i += LANES)
            for (int t = 0; t < PANEL; t += LANES) {
                Vec square[LANES];
                for (int lane = 0; lane < LANES; ++lane) square[lane] = load(state[width + i + lane] + t);
                transpose(square);
                const Vec centre = load(code.values.mean + head * size + i);
                for (int lane = 0; lane < LANES; ++lane)
                    put(values + (first + t + lane) * size + i, square[lane] + centre);
            }
    }
}

void expand(int, Records records, Worklist<ExpandItem> work, LayerCode code, ExactPages target) {
    const int kv = records.heads.kv;
    with_type(records.heads.dtype, [&](auto type) {
        parallel(*work.count * kv, [&](int task) {
            const ExpandItem& page = work.rows[task / kv];
            auto* slab = slab_of<decltype(type)>(target, page.entry, 0, task % kv);
            expand_head(records, code, page.slot, page.page, task % kv, slab);
        });
    });
}

struct RecordForm : SlabForm {
    static constexpr bool CAUSAL = false;
    const Records& records;
    const LayerCode& code;

    int position(const SealedSegment& s) const { return s.position; }
    int visible(const SealedSegment& s) const { return s.keys; }
    void add_page(const SealedSegment& s, int page, const Task& task, Room& room, Sums* sums) const {
        const int size = records.heads.size, width = width_of(records.heads);
        float* slab = room.spare;
        expand_head(records, code, s.start + page, page, task.head, slab);
        if (!page && first_seen(records.heads, s.position) < SINKS)
            with_type(records.heads.dtype, [&](auto type) {
                const auto* sinks =
                    sinks_of<decltype(type)>(records.heads, records.arena, s.sinks, code.layer, task.head);
                for (int t = 0; t < SINKS; ++t)
                    for (int i = 0; i < size; ++i) {
                        slab[i * PAGE + t] = load_one(sinks + t * width + i);
                        slab[(PAGE + t) * size + i] = load_one(sinks + (SINKS + t) * width + i);
                    }
            });
        add_slab(slab, slab, records.heads, page, task.rows, room, sums);
    }
};

void attend_records(int, Rows q, Records records, Worklist<SealedSegment> work, LayerCode code, PartialAttention into) {
    attend(q, records.heads, work, into, RecordForm{{}, records, code});
}

}  // namespace
}  // namespace aquaserve
