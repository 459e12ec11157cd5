// The kernels' arguments. They mirror layout.py and worklist.py, and backend.py says what each kernel does.
#pragma once

#include <cstddef>
#include <cstdint>

namespace aquaserve {

constexpr int PAGE = 128, SINKS = 4, BAND = 16;
constexpr int TAPS = 4, STATE_COLUMNS = 32;
constexpr int MAX_HEAD = 256;
constexpr int PANEL = 32;          // columns of a matrix that lie together
constexpr int INPUT_NORM = 32700;  // of a token's numbers, once they are rounded to int16 for an IntegerMatrix
constexpr int RUN = 128;           // words of a row of a left operand that lie together

enum class Dtype { Float32, Float16, BFloat16 };
enum class ExpertInput { Token, Pair, Expert };
enum class Grid { Int8, Int4, Fp4, None };
enum class Activation { Silu, Gelu, Clamped, Sigmoid };

// Activations. Their number of rows comes with each call, so that a recorded step can be replayed on any.
struct Rows {
    float* data;  // null if absent
    ptrdiff_t stride;
    int width;
    float* operator[](ptrdiff_t row) const { return data + row * stride; }
};

// A weight that 12 bits can't hold.
struct Escape {
    int32_t place;  // input · PANEL + column
    float value;    // over its column's scale
};

// A layer's weights: [experts][panels][inputs][PANEL], or, for bf16 dot products, […][inputs / 2][PANEL][2], or, if it
// has scales, 12-bit: [experts][panels][inputs / 8][3][PANEL] words.
// If it has a grid, a panel is a row of groups, each: fp16 scales[PANEL], perhaps fp16 zeros[PANEL], and
// words[][PANEL]. A word's bytes hold inputs 0, 2, 1 and 3; or, of 4 bits, inputs 0 to 3 in their low halves and 4 to 7
// in the high. Half of each panel of a gated matrix is the gate's columns, and the other half the columns that they
// gate.
struct Matrix {
    const char* data;
    Dtype dtype;
    const float* bias;  // [experts][panels][PANEL], or null
    int experts, panels, outputs, inputs;
    ptrdiff_t panel_bytes;
    bool gated;
    Activation activation;
    const float* scales;           // [experts][panels][PANEL], or null
    const int32_t* escape_starts;  // [experts · panels + 1]
    const Escape* escapes;
    Grid grid;
    int group, columns;  // the last without its padding
    bool has_zeros;
    const int32_t* order;  // [experts][columns]: the input that each column multiplies, or null
};

struct Selector {
    int experts, active;
    bool by_norm, renormalize, sigmoid;
    float rest_scale;
};
struct NormBounds {
    const float *rest, *error;
    float rounding, tolerance;
};
struct Survivors {
    int32_t* experts;
    float* stopped;
};
struct TopKOutput {
    int32_t* experts;
    float* shares;
    int active;
};
struct Gate {
    Rows rows;
    ptrdiff_t step;  // from one expert's run to the next's, or 0 if its runs are the pairs'
};
struct Dispatch {
    int32_t* pairs;
    int32_t* starts;
    int active;
};

// A row of a work list. It keeps its fields' names, so that a test can hold them to its tuple in worklist.py.
#define WORK_ROW(Name, ...)                                 \
    struct Name {                                           \
        int32_t __VA_ARGS__;                                \
        static constexpr const char* FIELDS = #__VA_ARGS__; \
    }
WORK_ROW(Segment, row, size, position, first, entry);
WORK_ROW(SealedSegment, row, size, keys, start, sinks, position);
WORK_ROW(StateSegment, row, size, source, target, snapshot, snapshot_after);
WORK_ROW(RebuildItem, block, slot);
WORK_ROW(EncodeItem, entry, page, block, slot, sinks);
WORK_ROW(HotEncodeItem, entry, page, target, sinks);
WORK_ROW(ExpandItem, slot, page, entry);

template <class T>
struct Worklist {
    const T* rows;
    const int32_t* count;
};

struct Heads {
    int queries, kv, size;
    float scale;
    Dtype dtype;
    int window;
    float softcap;
};
struct Arena {
    uint8_t* data;
    ptrdiff_t block_bytes;
    uint8_t* operator[](ptrdiff_t block) const { return data + block * block_bytes; }
};
struct ExactPages {
    Heads heads;
    Arena arena;
    const int32_t* table;
    int parts, slabs_per_block;
};

// A scratch slot is [PAGE / PANEL][2C][PANEL]: tokens lie across vector lanes, and each strip of them stands alone.
struct Records {
    Heads heads;
    Arena arena;
    float* scratch;
    const float* rope;
};

// The matrix balance[input] · words[output][input] · units[output], as a left operand (see gemm.h) of int16 pairs.
struct IntegerMatrix {
    const float *words, *balance, *units;
    int inputs, outputs;
};

// `analyse` is transposed, in fp32, and laid out as a left operand.
struct Code {
    IntegerMatrix predict, synthesize;
    const float *mean, *analyse, *grids;
    const int32_t *widths, *starts;
    int groups, group_size, offset;
};
struct LayerCode {
    int layer;
    Code keys, values;
};

// For each head: `from_keys` is the keys' analyse, transposed, as a left operand. The others are fp16 [D][D]: the
// keys' synthesize, transposed, and the values' analyse and synthesize.
struct HotCode {
    int layer;
    const int32_t *key_widths, *value_widths;
    const float *key_steps, *value_steps, *from_keys, *mean;
    const uint16_t *from_queries, *from_values, *to_values;
    const int32_t* places;
    float reach;
};
struct HotPages {
    Heads heads;
    Arena arena;
    const int32_t* table;
    int parts;
};

struct Recurrence {
    bool delta_rule;
    int key_heads, heads, key_size, value_size, tile_channels, state_tiles, tiles;
};
struct RecurrentWeights {
    const float *taps, *bias, *rate, *step_bias, *skip;
};
struct States {
    Recurrence shape;
    Arena arena;
    const int32_t* table;
    int parts, tiles_per_block;
};

struct PartialAttention {
    Rows out, lse;
};

struct Draw {
    uint64_t seed;  // already hashed with the index
    int32_t index;
    float temperature, top_p, min_p;
    int32_t top_k;
    float repetition_penalty, presence_penalty, frequency_penalty;
    int32_t counts, mask;
};

// One instruction set's kernels.
struct Kernels {
    void (*embed)(int rows, const int32_t* ids, Matrix table, float scale, Rows out);
    void (*copy)(int rows, Rows x, Rows out);
    void (*rms_norm)(int rows, Rows x, const float* gain, int run, float eps, Rows residual, Rows out);
    void (*linear)(int rows, Rows x, const float* gain, float eps, Matrix, Rows residual, float scale, Rows out);
    void (*gate)(int rows, Rows x, Rows gates, Activation, const float* bias, Rows out);
    void (*prune)(int rows, Rows leading, Rows x, NormBounds, Selector, Survivors out);
    void (*select)(int rows, Rows x, Selector, const float* bias, const float* stopped, TopKOutput out);
    void (*dispatch)(int rows, TopKOutput, int64_t* load, int experts, Dispatch out);
    void (*grouped_linear)(int rows, Rows x, Matrix, Dispatch, ExpertInput, Gate, Rows out);
    void (*combine)(int rows, Rows x, TopKOutput, Rows residual, float scale, int first, int end, Rows out);
    void (*rotate_and_store)(int rows, Rows q, Rows k, Rows v, const float* rope, ExactPages, Worklist<Segment>,
                             int layer, Rows out);
    void (*attend_exact)(int rows, Rows q, ExactPages, Worklist<Segment>, int layer, PartialAttention into);
    void (*attend_records)(int rows, Rows q, Records, Worklist<SealedSegment>, LayerCode, PartialAttention into);
    void (*rebuild)(int rows, Records, Worklist<RebuildItem>, LayerCode);
    void (*encode)(int rows, Records, Worklist<EncodeItem>, LayerCode, ExactPages source, int source_layer);
    void (*expand)(int rows, Records, Worklist<ExpandItem>, LayerCode, ExactPages target);
    void (*encode_hot)(int rows, HotPages, Worklist<HotEncodeItem>, HotCode, ExactPages source, int source_layer);
    void (*attend_hot)(int rows, Rows q, HotPages, Worklist<SealedSegment>, HotCode, PartialAttention into);
    void (*convolve)(int rows, Rows x, RecurrentWeights, States, Worklist<StateSegment>, int layer, Rows out);
    void (*scan)(int rows, Rows x, Rows gates, RecurrentWeights, States, Worklist<StateSegment>, int layer, Rows out);
    void (*adjust_logits)(int rows, Rows logits, const Draw*, const int16_t* counts, const int32_t* masks, Rows out);
    void (*draw)(int rows, Rows logits, const Draw*, int16_t* counts, int32_t* tokens);
};

// kernels.cpp, compiled once for each instruction set.
extern const Kernels portable, avx2, avx512, avx512_vnni, avx512_bf16;

}  // namespace aquaserve
