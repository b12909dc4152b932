// Element-wise factors: a constant, DoRA's gains, a dropout mask, a position's scale or a soft cap.
#include "dropout.cuh"

INLINE float quotient(float value, float length) { return length == 0 ? 0 : value / length; }

INLINE Floats<4> load_gains(const float* magnitudes, const float* lengths, i64 col, int count) {
    Floats<4> gains = load<4>(vector_of(magnitudes), 0, col, count);
    Floats<4> divisors = load<4>(vector_of(lengths), 0, col, count);
    UNROLL for (int i = 0; i < 4; i++) gains[i] = quotient(gains[i], divisors[i]);
    return gains;
}

// Whichever is present, or else `constant`.
struct Factors {
    const float* magnitudes;
    const float* lengths;
    Mask mask;
    float dropped, kept;
    const u32* positions;
    u32 interval;
    float beta, soft_cap, constant;
};

// y = factor x + bias + addend
KERNEL(256) scale(View x, Factors by, View bias, View addend, View y, i64 cols) {
    Cell<4> cell(cols);
    if (!cell.count) return;
    Floats<4> values = load<4>(x, cell.row, cell.col, cell.count);
    Floats<4> factors = {by.constant, by.constant, by.constant, by.constant};
    Floats<4> sums = load<4>(addend, cell.row, cell.col, addend.data ? cell.count : 0);
    Floats<4> biases = load<4>(bias, 0, cell.col, bias.data ? cell.count : 0);
    if (by.magnitudes) {
        factors = load_gains(by.magnitudes, by.lengths, cell.col, cell.count);
    } else if (by.mask.row_keys) {
        u32 seed = by.mask.seed(cell.row);
        UNROLL for (int i = 0; i < 4; i++) {
            factors[i] = by.mask.keeps(seed, cell.col / 2 + i / 2, i % 2) ? by.kept : by.dropped;
        }
    } else if (by.positions) {
        float factor = 1 + by.beta * logf(1 + by.positions[cell.row] / by.interval);
        UNROLL for (int i = 0; i < 4; i++) factors[i] = factor;
    } else if (by.soft_cap) {
        UNROLL for (int i = 0; i < 4; i++) values[i] = soft_capped(values[i], by.soft_cap);
    }
    UNROLL for (int i = 0; i < 4; i++) sums[i] += factors[i] * values[i] + biases[i];
    store(y, cell.row, cell.col, cell.count, sums);
}
TILE(scale, 256 * 4)

constexpr int BLOCK_COLS = 32, BLOCK_ROWS = 64;

// A block takes some columns of all the rows, so their sums need no atomics. x becomes its gradient.
KERNEL(BLOCK_COLS / 4 * BLOCK_ROWS) scale_backward(View x, View dy, const float* magnitudes, const float* lengths,
                                                   float* gradient, i64 rows, i64 cols) {
    __shared__ float partial[BLOCK_ROWS][BLOCK_COLS + 1];
    int first_row = threadIdx.x / (BLOCK_COLS / 4), within = threadIdx.x % (BLOCK_COLS / 4) * 4;
    i64 first_col = i64(blockIdx.x) * BLOCK_COLS, col = first_col + within;
    int count = int(max(min(cols - col, 4ll), 0ll));
    Floats<4> gains = load_gains(magnitudes, lengths, col, count), sums = {};
    for (i64 row = first_row; row < rows; row += BLOCK_ROWS) {
        Floats<4> values = load<4>(x, row, col, count), slopes = load<4>(dy, row, col, count);
        UNROLL for (int i = 0; i < 4; i++) sums[i] += values[i] * slopes[i], slopes[i] *= gains[i];
        store(x, row, col, count, slopes);
    }
    UNROLL for (int i = 0; i < 4; i++) partial[first_row][within + i] = sums[i];
    __syncthreads();
    col = first_col + threadIdx.x;
    if (!gradient || threadIdx.x >= BLOCK_COLS || col >= cols) return;
    float sum = 0;
    ROLLED for (int row = 0; row < BLOCK_ROWS; row++) sum += partial[row][threadIdx.x];
    gradient[col] += quotient(sum, lengths[col]);
}
TILE(scale_backward, BLOCK_COLS)
