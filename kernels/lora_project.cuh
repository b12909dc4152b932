// An adapter's first product: out [tokens, rank] = scale * dropout(x) * A^T, or scale * dy * B.
//
// A warp takes 32 channels at a time. Lane 4 g + q holds 8 of them for the tokens g, g + 8 and so on.
#pragma once
#include "lora.cuh"

struct Projection {
    const u16* x;
    const u16* matrix;  // A [rank, channels], or B [channels, rank]
    u16* out;           // Padded with zeros to a multiple of 16 columns.
    u16* copy;          // Of `out`, for the input's extra columns. May be absent.
    Mask mask;
    int x_stride, matrix_stride, out_stride, copy_stride, channels, rank;
    int first_channel;  // Where `x` starts in the whole input.
    float scale;

    INLINE void write(int token, int chunk, Floats<4> sums) const {
        int col = 16 * chunk + threadIdx.x % 4 * 4;
        UNROLL for (int i = 0; i < 4; i++) sums[i] *= scale;
        store(View{(char*)out, out_stride, TYPE}, token, col, 4, sums);
        if (copy) store(View{(char*)copy, copy_stride, TYPE}, token, col, 4, sums);
    }
};

// Which of the 32 channels a lane holds: 8 neighbours, or two runs of 4 that are 16 apart. The
// latter lets a warp read float32 in whole sectors.
enum Runs { ONE_RUN, TWO_RUNS };

template <Runs RUNS>
INLINE int channel_of(int word) {
    int q = threadIdx.x % 4;
    return RUNS == ONE_RUN ? 8 * q + 2 * word : 4 * q + word / 2 * 16 + word % 2 * 2;
}

template <Runs RUNS>
INLINE void drop_all(Words<4>& x, const Mask& mask, u32 seed, int base) {
    UNROLL for (int word = 0; word < 4; word++) drop(x.word[word], mask, seed, (base + channel_of<RUNS>(word)) / 2);
}

// 16 ranks by 32 channels of the matrix. Ranks are dealt to the two mma tiles so that a lane's
// results are 4 neighbouring ones.
struct Factor {
    Words<4> tile[2];

    template <Runs RUNS>
    static INLINE Factor of_a(const Projection& job, int chunk, int base) {
        Factor factor;
        int g = threadIdx.x % 32 / 4;
        UNROLL for (int n = 0; n < 2; n++) {
            int rank = 16 * chunk + g / 2 * 4 + 2 * n + g % 2;
            const u16* row = job.matrix + i64(rank) * job.matrix_stride;
            constexpr int WORDS = RUNS == ONE_RUN ? 4 : 2;
            UNROLL for (int first = 0; first < 4; first += WORDS) {
                int channel = base + channel_of<RUNS>(first);
                Words<WORDS> run = read_if<WORDS>(channel < job.channels && rank < job.rank, row + channel);
                UNROLL for (int i = 0; i < WORDS; i++) factor.tile[n].word[first + i] = run.word[i];
            }
        }
        return factor;
    }

    // B as it lies, with ranks where channels should be. `transposed` must follow.
    static INLINE Factor of_b(const Projection& job, int chunk, int base) {
        Factor factor;
        int g = threadIdx.x % 32 / 4, rank = 16 * chunk + threadIdx.x % 4 * 4;
        bool aligned = job.matrix_stride % 4 == 0 && is_aligned<2>(job.matrix);
        UNROLL for (int word = 0; word < 4; word++) {
            int channel = base + g / 2 * 8 + 2 * word + g % 2, count = channel < job.channels ? job.rank - rank : 0;
            const u16* from = job.matrix + i64(channel) * job.matrix_stride + rank;
            Words<2> ranks = read_if<2>(aligned && count > 0, from);
            if (!aligned) UNROLL for (int i = 0; i < 4; i++) if (i < count) ranks.word[i / 2] |= u32(from[i]) << i % 2 * 16;
            UNROLL for (int n = 0; n < 2; n++) factor.tile[n].word[word] = ranks.word[n];
        }
        return factor;
    }

    INLINE Factor transposed() const {
        Factor factor;
        UNROLL for (int i = 0; i < 8; i++) {
            asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                         : "=r"(factor.tile[i / 4].word[i % 4]) : "r"(tile[i / 4].word[i % 4]));
        }
        return factor;
    }
};

// A warp's share of the sums of 16 tokens and 16 ranks.
struct Sums {
    float tile[2][4];

    INLINE void add(const Words<4>& upper, const Words<4>& lower, const Factor& factor) {
        UNROLL for (int k = 0; k < 4; k += 2) UNROLL for (int n = 0; n < 2; n++) {
            u32 a[4] = {upper.word[k], lower.word[k], upper.word[k + 1], lower.word[k + 1]};
            mma(tile[n], a, factor.tile[n].word[k], factor.tile[n].word[k + 1]);
        }
    }
};

// Adds both up over the block. Warp w < 4 returns, of `pair[w / 2]`, the tokens from 8 (w % 2) on.
template <int WARPS>
INLINE Floats<4> total_of(const Sums* pair) {
    Floats<4> runs[4];
    UNROLL for (int r = 0; r < 4; r++) UNROLL for (int i = 0; i < 4; i++)
        runs[r][i] = pair[r / 2].tile[i / 2][r % 2 * 2 + i % 2];
    return across_warps<WARPS>(runs);
}
