// Quantisation to NF4 and back.
#include "nf4.cuh"

// One warp takes one block. `limits` holds the largest share that each code stands for.
KERNEL(256) quantize(View x, i64 length, Levels limits, u8* codes, float* maxima) {
    i64 pair = i64(blockIdx.x) * blockDim.x + threadIdx.x, block = pair / 32;
    if (block * BLOCK >= length) return;
    Floats<2> values = load<2>(x, 0, 2 * pair, int(min(length - 2 * pair, 2ll)));
    float largest = across_lanes<Max>(fmaxf(fabsf(values[0]), fabsf(values[1])));
    if (__any_sync(ALL_LANES, isnan(values[0]) || isnan(values[1]))) largest = NAN;
    u32 byte = 0;
    UNROLL for (int i = 0; i < 2; i++) {
        float share = largest == 0 ? 0 : values[i] / largest;
        byte <<= 4;
        UNROLL for (int code = 0; code < 15; code++) byte += share > limits.of[code];
    }
    if (2 * pair < length) codes[pair] = u8(byte);
    if (threadIdx.x % 32 == 0) maxima[block] = largest;
}
TILE(quantize, 256 * 2)

// For rows that are multiples of 8 long and codes aligned to 4 bytes.
struct Dequantization {
    Quantized weight;
    View y;
    u32 runs, runs_per_row;
};

// A thread takes this many runs of 8.
constexpr int RUNS = 4;

KERNEL(256) dequantize(const __grid_constant__ Jobs<Dequantization> jobs, const __grid_constant__ Levels levels) {
    const auto [weight, y, runs, runs_per_row] = jobs.mine();
    if (u32(jobs.tile()) * 256 * RUNS >= runs) return;
    __shared__ float level[16];
    if (threadIdx.x < 16) level[threadIdx.x] = levels.of[threadIdx.x];
    u32 first = u32(jobs.tile()) * 256 * RUNS + threadIdx.x, codes[RUNS], blocks[RUNS];
    float scales[RUNS];
    UNROLL for (int i = 0; i < RUNS; i++) {
        u32 run = min(first + 256 * i, runs - 1);
        codes[i] = ((const u32*)weight.codes)[run], blocks[i] = run / (BLOCK / 8);
    }
    weight.scales_of(blocks, scales);
    __syncthreads();
    UNROLL for (int i = 0; i < RUNS; i++) {
        u32 run = first + 256 * i;
        if (run >= runs) return;
        Floats<8> values;
        UNROLL for (int j = 0; j < 8; j++) values[j] = level[codes[i] >> (4 * (j ^ 1)) & 15] * scales[i];
        store(y, run / runs_per_row, run % runs_per_row * 8, 8, values);
    }
}
TILE(dequantize, 256 * RUNS)

KERNEL(256) dequantize_unaligned(Quantized weight, const __grid_constant__ Levels levels, i64 cols, View y) {
    Cell<1> cell(cols);
    if (!cell.count) return;
    u64 at = cell.row * cols + cell.col;
    u32 code = weight.codes[at / 2] >> (at % 2 ? 0 : 4) & 15;
    float scale[1];
    weight.scales_of({u32(at / BLOCK)}, scale);
    store_one(y, cell.row, cell.col, levels.of[code] * scale[0]);
}
TILE(dequantize_unaligned, 256)
