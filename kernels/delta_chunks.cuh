// What each chunk of the delta rule does on its own. A block takes one value head of one chunk, and
// a warp one tile of its tokens.
#pragma once
#include "delta.cuh"

struct Chunk {
    int head, index, row;
    const Gates& gates;
    Tiles queries, keys;

    INLINE explicit Chunk(const Delta& delta)
        : head(blockIdx.x % delta.layout.value_heads), index(blockIdx.x / delta.layout.value_heads),
          row(threadIdx.x / 32), gates(delta.gates[delta.slot(head, index)]),
          queries(delta.like_keys(delta.queries, head / delta.layout.group(), index)),
          keys(delta.like_keys(delta.keys, head / delta.layout.group(), index)) {}
};

// Makes P, and T = (I + A)⁻¹ by substitution in float32, a column for each thread.
KERNEL(128) delta_invert(Delta delta) {
    // Rows of 72 leave a tile's accesses without bank conflicts.
    __shared__ __align__(16) float system[CHUNK][CHUNK + 8], inverse[CHUNK][CHUNK + 8];
    Chunk chunk(delta);
    int row = chunk.row;
    auto pair = [&](float (*matrix)[CHUNK + 8], int col, int i) -> float2& {
        return (float2&)matrix[16 * row + row_in(half_of(i))][16 * col + col_in(quarter_of(i))];
    };
    ByRow beta(chunk.gates.beta + 16 * row);
    ROLLED for (int col = 0; col <= row; col++) {
        PairProducts products(chunk.queries, chunk.keys, chunk.keys, row, col);
        Sums decay = decays(chunk.gates, row, col), a;
        EACH a[i] = is_diagonal(row, col, i) ? 0 : beta[i] * decay[i] * products.of_second[i];
        UNROLL for (int i = 0; i < 8; i += 2) pair(system, col, i) = {a[i], a[i + 1]};
        delta.triangle(delta.scores, chunk.head, chunk.index)[lower(row, col)].set(Tile(scaled(products.of_first, decay)));
    }
    __syncthreads();
    int column = threadIdx.x, first = column / 32 * 32, end = min(CHUNK, delta.tokens - CHUNK * chunk.index);
    ROLLED for (int i = first; i < CHUNK; i++) inverse[i][column] = i == column;
    ROLLED for (int i = first + 1; i < end; i++) {
        float sum = 0;
        _Pragma("unroll 2") for (int k = first; k < i; k += 4) {
            float4 a = (float4&)system[i][k];
            sum += a.x * inverse[k][column] + a.y * inverse[k + 1][column] + a.z * inverse[k + 2][column] +
                   a.w * inverse[k + 3][column];
        }
        inverse[i][column] -= sum;
    }
    __syncthreads();
    ROLLED for (int col = 0; col <= row; col++) {
        Sums t;
        UNROLL for (int i = 0; i < 8; i += 2) {
            float2 values = pair(inverse, col, i);
            t[i] = values.x, t[i + 1] = values.y;
        }
        delta.triangle(delta.inverses, chunk.head, chunk.index)[lower(row, col)].set(Tile(t));
    }
}

// Makes one value head's share of dQ and dK, and the terms of its gates' gradients.
KERNEL(128) delta_chunk_backward(Delta delta, DeltaGradients gradients) {
    __shared__ StoredTile d_query_products[LOWER_TILES], d_key_products[LOWER_TILES];
    Chunk chunk(delta);
    int row = chunk.row;
    auto like_values = [&](StoredTile* all) { return delta.like_values(all, chunk.head, chunk.index); };
    Tiles d_out = like_values(delta.out), d_errors = like_values(delta.values), updates = like_values(delta.updates);
    GateTerms& terms = gradients.terms[delta.slot(chunk.head, chunk.index)];
    ByRow beta(chunk.gates.beta + 16 * row), d_beta, as_later, written;

    ROLLED for (int col = 0; col <= row; col++) {
        PairProducts d(d_out, d_errors, updates, row, col), products(chunk.queries, chunk.keys, chunk.keys, row, col);
        Sums decay = decays(chunk.gates, row, col), of_queries, of_keys;
        ByColumn as_earlier;
        EACH {
            bool diagonal = is_diagonal(row, col, i);
            of_queries[i] = decay[i] * d.of_first[i];
            of_keys[i] = diagonal ? 0 : -beta[i] * decay[i] * d.of_second[i];
            float share = diagonal ? 0 : of_queries[i] * products.of_first[i] + of_keys[i] * products.of_second[i];
            as_later[i] += share, as_earlier[i] += share;
            if (diagonal) d_beta[i] = d.of_second[i];
        }
        d_query_products[lower(row, col)].set(Tile(of_queries));
        d_key_products[lower(row, col)].set(Tile(of_keys));
        Floats<4> totals = as_earlier.totals();
        UNROLL for (int quarter = 0; quarter < 4; quarter++)
            if (lane() < 4) terms.as_earlier[row][16 * col + col_in(quarter)] = totals[quarter];
    }
    __syncthreads();

    Tiles states = delta.like_states(delta.states, chunk.head, chunk.index);
    Tiles d_states = delta.like_states(gradients.d_states, chunk.head, chunk.index);
    ByRow from_start(chunk.gates.from_start + 16 * row), to_end(chunk.gates.to_end + 16 * row);
    float carried = 0;
    ROLLED for (int k = 0; k < chunk.keys.cols; k++) {
        Sums d_queries, d_keys, as_writer;
        ROLLED for (int v = 0; v < updates.cols; v++) {
            Tile state = states(k, v), d_state = d_states(k, v);
            Tile d_o = d_out(row, v), d_error = d_errors(row, v), update = updates(row, v);
            d_queries.add(d_o, state), d_keys.add(d_error, state), as_writer.add(update, d_state);
            if (v % TOKEN_TILES != row) continue;
            Sums left = state.to_f32(), right = d_state.to_f32();
            EACH carried += left[i] * right[i];
        }
        Sums query = chunk.queries(row, k).to_f32(), key = chunk.keys(row, k).to_f32();
        EACH {
            d_queries[i] *= from_start[i], d_keys[i] *= -beta[i] * from_start[i], as_writer[i] *= to_end[i];
            as_later[i] += query[i] * d_queries[i] + key[i] * d_keys[i];
            written[i] += key[i] * as_writer[i];
            d_keys[i] += as_writer[i];
        }
        ROLLED for (int other = 0; other < TOKEN_TILES; other++) {
            Tile keys = chunk.keys(other, k).transposed();
            if (other <= row) {
                d_queries.add(d_query_products[lower(row, other)].get(), keys);
                d_keys.add(d_key_products[lower(row, other)].get(), keys);
            }
            if (other >= row) {
                d_keys.add(d_query_products[lower(other, row)].get().transposed(), chunk.queries(other, k).transposed());
                d_keys.add(d_key_products[lower(other, row)].get().transposed(), keys);
            }
        }
        delta.like_keys(gradients.d_queries, chunk.head, chunk.index).at(row, k).set(Tile(d_queries));
        delta.like_keys(gradients.d_keys, chunk.head, chunk.index).at(row, k).set(Tile(d_keys));
    }
    d_beta.totals().write(terms.d_beta + 16 * row);
    as_later.totals().write(terms.as_later + 16 * row);
    written.totals().write(terms.written + 16 * row);
    carried = across_lanes<Sum>(carried) * chunk.gates.from_start[CHUNK - 1];
    if (lane() == 0) terms.carried[row] = carried;
}
