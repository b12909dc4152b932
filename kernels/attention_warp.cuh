// What a warp does with 16 rows of scores or sums, whether mma.sync or wgmma made them. A lane holds
// them as tiles of 8 columns, laid out as tensor_core.cuh says.
#pragma once
#include "attention.cuh"
#include "tensor_core.cuh"

// Weights are 2 ^ (score - base). A row's base is raised only for a score this far above it, which
// spares most steps the rescaling of the output.
constexpr float SLACK = 4;

// A weight that at most one key of a row can have, even with rounding.
constexpr float DOMINANT = 0.6f;

// By way of a shuffle, which lets the assembler keep what follows from it in uniform registers.
INLINE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// threadIdx.x, read anew so that what follows from it is not kept in registers through a main loop.
INLINE u32 fresh_thread() {
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

INLINE float power_of_2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE const u16* at(const char* matrix, int stride, int row, int col) {
    return (const u16*)matrix + i64(row) * stride + col;
}

INLINE int row_of(int m, int i) { return 16 * m + i / 2 * 8 + threadIdx.x % 32 / 4; }
INLINE int col_of(int n, int i) { return 8 * n + i % 2 + threadIdx.x % 4 * 2; }

// Two neighbouring tiles of results, as a product's first operand.
INLINE void round_tiles(u32 (&a)[4], const float (*tiles)[4]) {
    UNROLL for (int i = 0; i < 4; i++) a[i] = pack(TYPE, tiles[i / 2][i % 2 * 2], tiles[i / 2][i % 2 * 2 + 1]);
}

// Sets what is masked to `hidden`. `row` and `col` are those of the lane's first score.
template <bool KEYS_ARE_ROWS, int N, int ROWS>
INLINE void mask(float (&scores)[N][4], const Rows<ROWS>& span, int row, int col, float hidden = -INFINITY) {
    UNROLL for (int first = 0; first < N; first += 8) UNROLL for (int half = 0; half < 2; half++) {
        int own = row + 8 * half, other = col + 8 * first;
        u64 seen = KEYS_ARE_ROWS ? span.queries_of(own, other) : span.keys_of(own, other);
        UNROLL for (int i = 0; i < 2 * min(N - first, 8); i++) {
            if (!(u32(seen >> i / 8 * 32) & 1 << (i / 2 * 8 + i % 2) % 32))
                scores[first + i / 2][2 * half + i % 2] = hidden;
        }
    }
}

// The largest of a lane's values in its upper or lower row.
template <int N>
INLINE float own_peak(const float (&scores)[N][4], int half) {
    float peak = scores[0][2 * half];
    UNROLL for (int i = 1; i < 2 * N; i++) peak = fmaxf(peak, scores[i / 2][2 * half + i % 2]);
    return peak;
}

// Adds the lane's part of each row's dot product, for two blocks of 16 by 16 in shared memory.
INLINE void add_row_dots(float (&dots)[2], u32 left, u32 right) {
    u32 a[4], b[4];
    LDMATRIX("", a, left);
    LDMATRIX("", b, right);
    UNROLL for (int i = 0; i < 4; i++) {
        float2 x = unpack(TYPE, a[i]), y = unpack(TYPE, b[i]);
        dots[i % 2] += x.x * y.x + x.y * y.y;
    }
}

// Takes each row's `excess` times a block of 16 by 16 in shared memory from two tiles of sums.
INLINE void subtract_excess(float (*tiles)[4], float upper_excess, float lower_excess, u32 block) {
    u32 pairs[4];
    LDMATRIX("", pairs, block);
    UNROLL for (int i = 0; i < 4; i++) {
        float *sums = tiles[i / 2] + i % 2 * 2, excess = i % 2 ? lower_excess : upper_excess;
        float2 channels = unpack(TYPE, pairs[i]);
        sums[0] -= excess * channels.x, sums[1] -= excess * channels.y;
    }
}

// With few key heads, `count` blocks split each group, and attention_splits adds up their sums.
struct Splits {
    float* sums;  // [tokens, key heads * count, key and value, HEAD]
    int count;

    INLINE float* of(const HeadLayout& layout, i64 row, int split) const {
        return sums + (row * layout.kv_heads * count + split) * 2 * HEAD;
    }

    // Writes a warp's sums for the first `rows` of the tokens from `token` on.
    template <int C>
    INLINE void write(const HeadLayout& layout, int split, int token, int rows, int first_col,
                      const float (&d_keys)[C][4], const float (&d_values)[C][4]) const {
        UNROLL for (int i = 0; i < 4; i += 2) {
            if (row_of(0, i) >= rows) continue;
            float* to = of(layout, token + row_of(0, i), split) + first_col + col_of(0, 0);
            UNROLL for (int c = 0; c < C; c++) {
                *(float2*)(to + 8 * c) = {d_keys[c][i], d_keys[c][i + 1]};
                *(float2*)(to + HEAD + 8 * c) = {d_values[c][i], d_values[c][i + 1]};
            }
        }
    }
};
