// The adapters' first product as a pass of its own, for up to RANK ranks a job. A block takes 32
// tokens, and its warps share out the channels.
#include "lora_project.cuh"
#include "extra_cols.cuh"

constexpr int TOKENS = 32, CHUNKS = RANK / 16, WARPS = RANK == 16 ? 16 : 8, STEPS = RANK == 16 ? 2 : 1;

template <bool BACKWARD>
INLINE void project(const Jobs<Projection>& jobs, int tokens) {
    const Projection job = jobs.mine();
    int warp = threadIdx.x / 32, first_token = jobs.tile() * TOKENS + threadIdx.x % 32 / 4;
    bool drops = !BACKWARD && job.mask.row_keys;
    u32 rows[4], seeds[4] = {};
    UNROLL for (int r = 0; r < 4; r++) rows[r] = min(first_token + 8 * r, tokens - 1);
    if (drops) UNROLL for (int r = 0; r < 4; r++) seeds[r] = job.mask.seed(rows[r]);

    Sums sums[CHUNKS][2] = {};
    ROLLED for (int first = warp * 32 * STEPS; first < job.channels; first += WARPS * 32 * STEPS) {
        Words<4> x[STEPS][4];
        Factor factors[STEPS][CHUNKS];
        UNROLL for (int step = 0; step < STEPS; step++) {
            int base = first + 32 * step, channel = base + channel_of<ONE_RUN>(0);
            UNROLL for (int r = 0; r < 4; r++)
                x[step][r] = read_if<4>(channel < job.channels, job.x + i64(rows[r]) * job.x_stride + channel);
            UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
                factors[step][chunk] = BACKWARD ? Factor::of_b(job, chunk, base) : Factor::of_a<ONE_RUN>(job, chunk, base);
        }
        UNROLL for (int step = 0; step < STEPS; step++) {
            if (drops) UNROLL for (int r = 0; r < 4; r++) drop_all<ONE_RUN>(x[step][r], job.mask, seeds[r], first + 32 * step);
            UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
                Factor factor = BACKWARD ? factors[step][chunk].transposed() : factors[step][chunk];
                UNROLL for (int m = 0; m < 2; m++) sums[chunk][m].add(x[step][2 * m], x[step][2 * m + 1], factor);
            }
        }
    }
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        if (16 * chunk >= job.rank) break;
        Floats<4> total = total_of<WARPS>(sums[chunk]);
        if (warp < 4 && first_token + 8 * warp < tokens) job.write(first_token + 8 * warp, chunk, total);
    }
}

// Blocks after those of the tokens write the extra columns.
KERNEL(32 * WARPS, 1)
lora_project(const __grid_constant__ Jobs<Projection> jobs, int tokens, const __grid_constant__ Jobs<ExtraCols> extras) {
    u32 blocks = (tokens + TOKENS - 1) / TOKENS * jobs.count;
    if (blockIdx.x < blocks) project<false>(jobs, tokens);
    else write_extra_cols(extras, blocks);
}
TILE(lora_project, TOKENS)

KERNEL(32 * WARPS, 1) lora_project_backward(const __grid_constant__ Jobs<Projection> jobs, int tokens) {
    project<true>(jobs, tokens);
}
TILE(lora_project_backward, TOKENS)
