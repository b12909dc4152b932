// attention_queries.cu for Hopper. A block owns queries and their `d_out`, and streams first their
// `out`, then values and keys.
#include "hopper_block.cuh"

constexpr int KEYS = 128;
using Queries = Block<HEAD == 64 ? 2 : 1, 2, HEAD == 64 ? 8 : 4, 1, KEYS>;

// Notes for each of the lane's two rows a key that dominates it, if the lane holds that key's weight.
INLINE void note_dominant(int (&dominant)[2], const float (&weights)[KEYS / 8][4], int key) {
    if (!__any_sync(ALL_LANES, fmaxf(own_peak(weights, 0), own_peak(weights, 1)) > DOMINANT)) return;
    UNROLL for (int half = 0; half < 2; half++) {
        int col = -1;
        UNROLL for (int i = 0; i < KEYS / 4; i++) if (weights[i / 2][2 * half + i % 2] > DOMINANT) col = i / 2 * 8 + i % 2;
        if (col >= 0) dominant[half] = key + col_of(0, 0) + col;
    }
}

// Takes each row's excess back from its dominant key, if it has one. attention_queries.cu says why.
INLINE void correct(float (&d_queries)[HEAD / 8][4], const float (&excess)[2], int (&dominant)[2], const u16* keys,
                    int stride) {
    if (!__any_sync(ALL_LANES, max(dominant[0], dominant[1]) >= 0)) return;
    UNROLL for (int half = 0; half < 2; half++) UNROLL for (int step = 1; step < 4; step *= 2)
        dominant[half] = max(dominant[half], __shfl_xor_sync(ALL_LANES, dominant[half], step));
    Staging staging;
    Words<4> pieces[Staging::PIECES] = {};
    UNROLL for (int i = 0; i < Staging::PIECES; i++) {
        int key = __shfl_sync(ALL_LANES, dominant[2 * i / Staging::PIECES], staging.row(i) % 8 * 4);
        if (key >= 0) pieces[i] = *(const Words<4>*)(keys + i64(key) * stride + staging.col());
    }
    __syncwarp();
    UNROLL for (int i = 0; i < Staging::PIECES; i++) staging.piece(i) = pieces[i];
    __syncwarp();
    UNROLL for (int k = 0; k < HEAD / 16; k++) subtract_excess(d_queries + 2 * k, excess[0], excess[1], staging.block(k));
}

KERNEL(THREADS, 1)
hopper_queries(const __grid_constant__ TensorMaps maps, const __grid_constant__ Attention attention,
               const __grid_constant__ AttentionGradients gradients) {
    const HeadLayout& layout = attention.layout;

    auto load = [&](Queries& block, const Work& work) {
        int key_col = layout.key_col(work.kv_head), first_key = work.key_from<KEYS>(0);
        block.stream({{maps.out, work.head * HEAD}}, work.start + work.first);
        ROLLED for (int key = first_key; key < work.keys_end(); key = work.key_from<KEYS>(key + KEYS)) {
            block.stream({{maps.qkv, key_col + layout.key_to_value()}}, work.start + key, work.len - key);
            if (key == first_key) block.own(work, {{maps.qkv, layout.query_col(work.head)}, {maps.d_out, work.head * HEAD}});
            block.stream({{maps.qkv, key_col}}, work.start + key, work.len - key);
        }
    };

    auto compute = [&](Queries& block, const Work& work) {
        int query = work.first + warp_row();
        float log_sum[2], delta[2] = {};
        UNROLL for (int half = 0; half < 2; half++) {
            int row = query + row_of(0, 2 * half);
            log_sum[half] = row < work.len ? attention.log_sums[attention.statistic(work.head, work.start + row)] : INFINITY;
        }
        auto own = block.owned.next_full();
        Queries::Slot out = block.streamed.next_full();
        u32 lane = fresh_thread() % 32;
        UNROLL for (int k = 0; k < HEAD / 16; k++) {
            add_row_dots(delta, block_address<OWN_ROWS>(own.offset() + OWN_BYTES, lane, query - work.first, k),
                         block_address<OWN_ROWS>(out.offset(), lane, query - work.first, k));
        }
        UNROLL for (int half = 0; half < 2; half++) delta[half] = across_lanes<Sum, 4>(delta[half]);
        // TMA is to overwrite what ordinary loads have just read, here and in the owned slot.
        fence_async(), out.release();

        u32 queries = own.offset() + 128 * group_row(), d_out = queries + OWN_BYTES;
        float d_queries[HEAD / 8][4] = {}, excess[2] = {}, to_base_2 = attention.scale * LOG2_E;
        int dominant[2] = {-1, -1};
        ROLLED for (int key = work.key_from<KEYS>(0), next; key < work.keys_end(); key = next) {
            float weights[KEYS / 8][4], d_scores[KEYS / 8][4];
            u32 rounded[KEYS / 16][4];
            next = work.key_from<KEYS>(key + KEYS);
            Queries::Slot values = block.streamed.next_full(), keys = block.streamed.next_full();
            start_dots(weights, queries, keys.offset());
            start_dots(d_scores, d_out, values.offset());
            await_products<1>(), pin(weights);
            if (!work.sees_all(query, 16, key, KEYS)) mask<false>(weights, work, query + row_of(0, 0), key + col_of(0, 0));
            UNROLL for (int n = 0; n < KEYS / 8; n++) UNROLL for (int i = 0; i < 4; i++)
                weights[n][i] = power_of_2(fmaf(weights[n][i], to_base_2, -log_sum[i / 2]));
            note_dominant(dominant, weights, key);
            await_products<0>(), pin(d_scores);
            values.release();
            if (next >= work.keys_end()) own.release();
            UNROLL for (int n = 0; n < KEYS / 8; n++) UNROLL for (int i = 0; i < 4; i++)
                d_scores[n][i] = weights[n][i] * (d_scores[n][i] - delta[i / 2]);
            round_all(rounded, d_scores, excess);
            start_multiplying(d_queries, rounded, keys.offset());
            await_products<0>(), pin(d_queries), pin(rounded);
            keys.release();
        }

        UNROLL for (int half = 0; half < 2; half++) {
            int row = query + row_of(0, 2 * half);
            excess[half] = across_lanes<Sum, 4>(excess[half]);
            if (threadIdx.x % 4 == 0 && row < work.len)
                gradients.deltas[attention.statistic(work.head, work.start + row)] = delta[half] + excess[half];
        }
        const u16* keys = at(attention.qkv, attention.qkv_stride, work.start, layout.key_col(work.kv_head));
        correct(d_queries, excess, dominant, keys, attention.qkv_stride);
        write_rows(d_queries, attention.scale, attention.scale, gradients.d_qkv, gradients.d_qkv_stride, work.start + query,
                   layout.query_col(work.head), work.len - query, gradients.rotation);
    };
    Queries::run<false>(attention, maps, layout.group(), load, compute);
}
TILE(hopper_queries, OWN_ROWS)
SHARED_BYTES(hopper_queries, Queries::END)
