// The delta rule's gates: beta and the decay, and the gated norm of its output. Forward and backward.
#pragma once
#include "delta.cuh"

// A g whose exponential is 0.
constexpr float FORGET = -128;

// In a block of one warp that takes one value head of one chunk, a lane has two neighbouring tokens.
struct TokenGates {
    float beta = 0, g = 0, slope = 0;  // The last is that of g by a.
    bool is_first = false;

    INLINE TokenGates(const Delta& delta, int head, int token) {
        if (token >= delta.tokens) return;
        float x = load_one(delta.projected, token, delta.layout.a_col(head)) + delta.dt_bias[head];
        float rate = expf(delta.a_log[head]);
        beta = Sigmoid(load_one(delta.projected, token, delta.layout.b_col(head)), false).value;
        g = -rate * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
        slope = -rate * Sigmoid(x, false).value;
        is_first = delta.positions[token] == 0;
    }
};

// The sum of `value` over the lanes before this one, or with UP false, after it.
template <bool UP>
INLINE float beyond_lane(float value) {
    auto neighbour = [](float of, int step) {
        float theirs = __shfl_sync(ALL_LANES, of, (lane() + (UP ? 32 - step : step)) % 32);
        return (UP ? lane() >= step : lane() + step < 32) ? theirs : 0;
    };
    value = neighbour(value, 1);
    UNROLL for (int step = 1; step < 32; step *= 2) value += neighbour(value, step);
    return value;
}

KERNEL(32) delta_gates(Delta delta) {
    int head = blockIdx.x % delta.layout.value_heads, chunk = blockIdx.x / delta.layout.value_heads;
    Gates& gates = delta.gates[delta.slot(head, chunk)];
    float coarse[2], fine[2];
    UNROLL for (int i = 0; i < 2; i++) {
        TokenGates token(delta, head, CHUNK * chunk + 2 * lane() + i);
        float g = token.is_first || token.g < FORGET ? FORGET : token.g;
        coarse[i] = rintf(256 * g) / 256, fine[i] = g - coarse[i];
        gates.beta[2 * lane() + i] = token.beta;
    }
    coarse[0] += beyond_lane<true>(coarse[0] + coarse[1]), coarse[1] += coarse[0];
    fine[0] += beyond_lane<true>(fine[0] + fine[1]), fine[1] += fine[0];
    float last_coarse = __shfl_sync(ALL_LANES, coarse[1], 31), last_fine = __shfl_sync(ALL_LANES, fine[1], 31);
    UNROLL for (int i = 0; i < 2; i++) {
        int at = 2 * lane() + i;
        gates.coarse[at] = coarse[i], gates.fine[at] = fine[i];
        gates.from_start[at] = expf(coarse[i] + fine[i]);
        gates.to_end[at] = expf((last_coarse - coarse[i]) + (last_fine - fine[i]));
    }
}

KERNEL(32) delta_gates_backward(Delta delta, DeltaGradients gradients) {
    int head = blockIdx.x % delta.layout.value_heads, chunk = blockIdx.x / delta.layout.value_heads;
    const GateTerms& terms = gradients.terms[delta.slot(head, chunk)];
    float later[2], earlier[2] = {}, carried = 0;
    UNROLL for (int i = 0; i < 2; i++) {
        int at = 2 * lane() + i;
        later[i] = terms.as_later[at];
        UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) if (tile >= at / 16) later[i] -= terms.as_earlier[tile][at];
    }
    UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) carried += terms.carried[tile];
    later[1] += beyond_lane<false>(later[0] + later[1]), later[0] += later[1];
    float written = terms.written[2 * lane()];
    earlier[0] = carried + beyond_lane<true>(written + terms.written[2 * lane() + 1]), earlier[1] = earlier[0] + written;

    float d_a_log = 0, d_dt_bias = 0;
    UNROLL for (int i = 0; i < 2; i++) {
        int at = 2 * lane() + i, token = CHUNK * chunk + at;
        if (token >= delta.tokens) continue;
        TokenGates gates(delta, head, token);
        float dg = gates.is_first ? 0 : later[i] + earlier[i];
        store_one(gradients.d_projected, token, delta.layout.b_col(head), terms.d_beta[at] * (1 - gates.beta));
        store_one(gradients.d_projected, token, delta.layout.a_col(head), dg * gates.slope);
        d_a_log += dg * gates.g, d_dt_bias += dg * gates.slope;
    }
    d_a_log = across_lanes<Sum>(d_a_log), d_dt_bias = across_lanes<Sum>(d_dt_bias);
    if (lane() > 0) return;
    if (gradients.d_a_log.data) store_one(gradients.d_a_log, chunk, head, d_a_log);
    if (gradients.d_dt_bias.data) store_one(gradients.d_dt_bias, chunk, head, d_dt_bias);
}

// 16 tokens of one value head's output.
struct Output : Rows {
    Tiles tiles;
    ByRow inverse_deviation;

    INLINE explicit Output(const Delta& delta) : Rows(delta, delta.layout.value_heads) {
        tiles = delta.like_values(delta.out, head, chunk);
        ByRow squares;
        ROLLED for (int col = 0; col < tiles.cols; col++) {
            Sums x = tiles.at(tile, col).get().to_f32();
            EACH squares[i] += x[i] * x[i];
        }
        squares = squares.totals();
        UNROLL for (int half = 0; half < 2; half++)
            inverse_deviation.value[half] = rsqrtf(squares.value[half] / delta.layout.value_size + delta.epsilon);
    }

    INLINE Sums normalized(int col) const { return scaled(tiles.at(tile, col).get().to_f32(), inverse_deviation); }
};

KERNEL(128) delta_output(Delta delta, View out) {
    Output rows(delta);
    int size = delta.layout.value_size;
    ROLLED for (int col = 0; col < rows.tiles.cols; col++) {
        Sums z = Strip(delta.layout.z_col(rows.head), size, col).read(delta.projected, rows.first, rows.inside);
        Sums y = scaled(rows.normalized(col), Strip(0, size, col).of_vector(delta.norm));
        EACH y[i] *= Sigmoid(z[i], true).value;
        Strip(rows.head * size, size, col).write(out, rows.first, rows.inside, y);
    }
}

// Replaces O by its gradient, after a first pass for the gradient's share along O.
KERNEL(128) delta_output_backward(Delta delta, DeltaGradients gradients) {
    Output rows(delta);
    int size = delta.layout.value_size;
    gradients.d_norm.type = F32;
    ByRow shrink;
    ROLLED for (int writes = 0; writes < 2; writes++) {
        ByRow along;
        ROLLED for (int col = 0; col < rows.tiles.cols; col++) {
            Strip of_z(delta.layout.z_col(rows.head), size, col), of_norm(0, size, col);
            Sums z = of_z.read(delta.projected, rows.first, rows.inside), x = rows.normalized(col);
            Sums d = Strip(rows.head * size, size, col).read(gradients.d_out, rows.first, rows.inside);
            ByColumn weight = of_norm.of_vector(delta.norm), d_weight;
            EACH {
                Sigmoid gate(z[i], true);
                z[i] = d[i] * x[i] * weight[i] * gate.slope;
                d_weight[i] += d[i] * x[i] * gate.value;
                d[i] *= weight[i] * gate.value;
                along[i] += d[i] * x[i];
                d[i] = rows.inverse_deviation[i] * (d[i] - shrink[i] * x[i]);
            }
            if (!writes) continue;
            rows.tiles.at(rows.tile, col).set(Tile(d));
            of_z.write(gradients.d_projected, rows.first, rows.inside, z);
            if (!gradients.d_norm.data) continue;
            store(gradients.d_norm, warp_in_grid(), of_norm.col, lane() < 4 ? of_norm.count : 0, d_weight.totals());
        }
        shrink = along.totals();
        UNROLL for (int half = 0; half < 2; half++) shrink.value[half] /= size;
    }
}
