// The extra columns that add adapters and biases within a projection's matrix product.
#pragma once
#include "common.cuh"

// `extra` holds `source` from column `at`, four bias columns from `bias_col`, and zeros elsewhere.
struct ExtraCols {
    View source, extra;
    const float* bias;
    int rows, cols, source_cols, at, bias_col;
    int ones;  // The input's side: its bias columns are ones.
};

// The work of the blocks from `first_block` on, of which each job has equally many.
// A bias is split into four terms of the compute type, which add up to its float32 value.
INLINE void write_extra_cols(const Jobs<ExtraCols>& jobs, u32 first_block) {
    u32 block = blockIdx.x - first_block, step = (gridDim.x - first_block) / jobs.count * blockDim.x;
    const ExtraCols job = jobs.list[block % jobs.count];
    u32 runs = job.cols / 4;
    ROLLED for (u32 item = block / jobs.count * blockDim.x + threadIdx.x; item < job.rows * runs; item += step) {
        int row = item / runs, col = item % runs * 4;
        Floats<4> values = load<4>(job.source, row, col - job.at, col < job.at ? 0 : job.at + job.source_cols - col);
        if (col == job.bias_col) {
            float rest = job.bias ? job.bias[row] : 0;
            UNROLL for (int i = 0; i < 4; i++) {
                float term = job.extra.type == F32 ? rest : unpack(job.extra.type, pack(job.extra.type, rest, 0)).x;
                values[i] = job.ones ? 1 : term;
                rest -= term;
            }
        }
        store(job.extra, row, col, 4, values);
    }
}
