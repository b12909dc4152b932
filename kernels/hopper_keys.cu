// attention_keys.cu for Hopper. A block owns keys and values, and streams the queries and `d_out` of
// their group, or of a split of it.
#include "hopper_block.cuh"

constexpr int QUERIES = HEAD == 64 ? 128 : 64, SLOTS = 4;
using Keys = Block<HEAD == 64 ? 2 : 1, 2, SLOTS, 2, QUERIES>;

// Each streamed slot has these too, at the end of shared memory.
struct alignas(16) Statistics {
    float log_sums[QUERIES], deltas[QUERIES];
};

INLINE Statistics& statistics_in(Keys::Slot slot) { return ((Statistics*)(shared + Keys::END))[slot.index]; }

KERNEL(THREADS, 1)
hopper_keys(const __grid_constant__ TensorMaps maps, const __grid_constant__ Attention attention,
            const __grid_constant__ AttentionGradients gradients, const __grid_constant__ Splits splits) {
    const HeadLayout& layout = attention.layout;

    auto load = [&](Keys& block, const Work& work) {
        ROLLED for (int head = work.head; head < work.heads_end; head++) {
            ROLLED for (int query = work.queries_begin(); query < work.queries_end(); query += QUERIES) {
                int lane = threadIdx.x % 32, rows = work.len - query;
                i64 first = attention.statistic(head, work.start + query + lane);
                float log_sums[QUERIES / 32] = {}, deltas[QUERIES / 32] = {};
                UNROLL for (int i = 0; i < QUERIES / 32; i++) {
                    if (32 * i + lane < rows)
                        log_sums[i] = attention.log_sums[first + 32 * i], deltas[i] = gradients.deltas[first + 32 * i];
                }
                Keys::Slot slot = block.streamed.next_empty();
                Statistics& statistics = statistics_in(slot);
                UNROLL for (int i = 0; i < QUERIES / 32; i++)
                    statistics.log_sums[32 * i + lane] = log_sums[i], statistics.deltas[32 * i + lane] = deltas[i];
                block.fill(slot, {{maps.qkv, layout.query_col(head)}, {maps.d_out, head * HEAD}},
                                    work.start + query, rows);
                if (head != work.head || query != work.queries_begin()) continue;
                int key_col = layout.key_col(work.kv_head);
                block.own(work, {{maps.qkv, key_col}, {maps.qkv, key_col + layout.key_to_value()}});
            }
        }
    };

    auto compute = [&](Keys& block, const Work& work) {
        auto own = block.owned.next_full();
        u32 keys = own.offset() + 128 * group_row(), values = keys + OWN_BYTES;
        int key = work.first + warp_row(), group_key = work.first + group_row();
        float d_keys[HEAD / 8][4] = {}, d_values[HEAD / 8][4] = {}, to_base_2 = attention.scale * LOG2_E;

        auto use = [&](int query, Keys::Slot slot) {
            const float2* log_sums = (const float2*)statistics_in(slot).log_sums + threadIdx.x % 4;
            const float2* deltas = (const float2*)statistics_in(slot).deltas + threadIdx.x % 4;
            u32 queries = slot.offset(), d_out = queries + QUERIES * ROW_BYTES;
            float weights[QUERIES / 8][4], d_scores[QUERIES / 8][4];
            u32 rounded_weights[QUERIES / 16][4], rounded_d_scores[QUERIES / 16][4];
            start_dots(weights, keys, queries);
            start_dots(d_scores, values, d_out);
            await_products<1>(), pin(weights);
            UNROLL for (int n = 0; n < QUERIES / 8; n++) {
                float2 log_sum = log_sums[4 * n];
                UNROLL for (int i = 0; i < 4; i++)
                    weights[n][i] = power_of_2(fmaf(weights[n][i], to_base_2, -(i % 2 ? log_sum.y : log_sum.x)));
            }
            if (!work.sees_all(query, QUERIES, key, 16)) mask<true>(weights, work, key + row_of(0, 0), query + col_of(0, 0), 0);
            pin(weights), await_products<0>(), pin(d_scores);
            UNROLL for (int n = 0; n < QUERIES / 8; n++) {
                float2 delta = deltas[4 * n];
                UNROLL for (int i = 0; i < 4; i++)
                    d_scores[n][i] = weights[n][i] * (d_scores[n][i] - (i % 2 ? delta.y : delta.x));
            }
            round_all(rounded_weights, weights), round_all(rounded_d_scores, d_scores);
            pin(rounded_d_scores);
            start_multiplying(d_values, rounded_weights, d_out);
            start_multiplying(d_keys, rounded_d_scores, queries);
            await_products<0>(), pin(d_keys), pin(d_values), pin(rounded_weights), pin(rounded_d_scores);
        };

        ROLLED for (int heads = work.heads_end - work.head; heads > 0; heads--) {
            ROLLED for (int query = work.queries_begin(); query < work.queries_end(); query += QUERIES) {
                Keys::Slot slot = block.streamed.next_full();
                if (group_key < work.len && work.sees_any(query, QUERIES, group_key, 64)) use(query, slot);
                slot.release();
            }
        }
        own.release();

        int token = work.start + key, rows = work.len - key, col = layout.key_col(work.kv_head);
        if (splits.count > 1) return splits.write(layout, work.split, token, rows, 0, d_keys, d_values);
        write_rows(d_values, 1, 1, gradients.d_qkv, gradients.d_qkv_stride, token, col + layout.key_to_value(), rows);
        write_rows(d_keys, attention.scale, attention.scale, gradients.d_qkv, gradients.d_qkv_stride, token, col, rows,
                   gradients.rotation);
    };
    Keys::run<true>(attention, maps, splits.count, load, compute);
}
TILE(hopper_keys, OWN_ROWS)
SHARED_BYTES(hopper_keys, Keys::END + SLOTS * sizeof(Statistics))
