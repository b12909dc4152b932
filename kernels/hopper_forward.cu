// attention_forward.cu for Hopper. A block owns queries, and streams keys and values.
#include "hopper_block.cuh"

constexpr int KEYS = 128;
using Forward = Block<HEAD == 64 ? 2 : 1, 1, HEAD == 64 ? 8 : 5, 1, KEYS>;

// The two warpgroups take turns to start products, so that one's softmax runs beside the other's products.
struct Turns {
    u32* timed_out;
    u32 group = uniform(threadIdx.x / 128), parity = group ^ 1;

    INLINE void take() {
        barrier_at(SPARE_SIGNALS + 8 * group).await(parity, timed_out);
        parity ^= 1;
    }
    INLINE void pass() const { barrier_at(SPARE_SIGNALS + 8 * (group ^ 1)).arrive(); }
};

KERNEL(THREADS, 1)
hopper_forward(const __grid_constant__ TensorMaps maps, const __grid_constant__ Attention attention) {
    const HeadLayout& layout = attention.layout;

    // A tile's values are used along with the next tile's keys, and come in that order.
    auto load = [&](Forward& block, const Work& work) {
        int key_col = layout.key_col(work.kv_head), key = work.key_from<KEYS>(0);
        block.stream({{maps.qkv, key_col}}, work.start + key);
        block.own(work, {{maps.qkv, layout.query_col(work.head)}});
        ROLLED for (int next; key < work.keys_end(); key = next) {
            next = work.key_from<KEYS>(key + KEYS);
            if (next < work.keys_end()) block.stream({{maps.qkv, key_col}}, work.start + next);
            block.stream({{maps.qkv, key_col + layout.key_to_value()}}, work.start + key, work.len - key);
        }
    };

    Turns turns = {maps.timed_out};
    auto compute = [&](Forward& block, const Work& work) {
        auto own = block.owned.next_full();
        u32 queries = own.offset() + 128 * group_row(), weights[KEYS / 16][4];
        int query = work.first + warp_row(), key = work.key_from<KEYS>(0), end = work.keys_end();
        float out[HEAD / 8][4] = {}, scores[KEYS / 8][4], base[2] = {-3e38f, -3e38f}, total[2] = {}, shrink[2];
        float to_base_2 = attention.scale * LOG2_E;

        // Turns the scores into weights, and moves on to the next keys.
        auto exponentiate = [&](Forward::Slot keys) {
            pin(scores);
            keys.release();
            if (!work.sees_all(query, 16, key, KEYS)) mask<false>(scores, work, query + row_of(0, 0), key + col_of(0, 0));
            UNROLL for (int half = 0; half < 2; half++) {
                float peak = across_lanes<Max, 4>(own_peak(scores, half)) * to_base_2;
                float raised = peak > base[half] + SLACK ? peak : base[half];
                shrink[half] = power_of_2(base[half] - raised);
                base[half] = raised;
            }
            UNROLL for (int n = 0; n < KEYS / 8; n++) UNROLL for (int i = 0; i < 4; i++)
                scores[n][i] = power_of_2(fmaf(scores[n][i], to_base_2, -base[i / 2]));
            pin(scores);
            key = work.key_from<KEYS>(key + KEYS);
        };
        auto await_output = [&](Forward::Slot values) {
            await_products<0>(), pin(out), pin(weights);
            values.release();
        };

        Forward::Slot keys = block.streamed.next_full(), values;
        turns.take();
        start_dots(scores, queries, keys.offset());
        turns.pass();
        await_products<0>();
        exponentiate(keys);
        if (key >= end) own.release();
        // The total is of the weights as rounded, as in attention_forward.cu.
        round_all(weights, scores, total);
        // One tile's softmax runs while the tensor cores multiply the values of the tile before.
        ROLLED while (key < end) {
            keys = block.streamed.next_full(), values = block.streamed.next_full();
            turns.take();
            start_dots(scores, queries, keys.offset());
            start_multiplying(out, weights, values.offset());
            turns.pass();
            await_products<1>();
            exponentiate(keys);
            // This branch also keeps the assembler from moving the wait ahead of the softmax.
            if (key >= end) own.release();
            await_output(values);
            if (__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) {
                UNROLL for (int c = 0; c < HEAD / 8; c++) UNROLL for (int i = 0; i < 4; i++) out[c][i] *= shrink[i / 2];
                total[0] *= shrink[0], total[1] *= shrink[1];
            }
            round_all(weights, scores, total);
        }
        values = block.streamed.next_full();
        start_multiplying(out, weights, values.offset());
        await_output(values);

        UNROLL for (int half = 0; half < 2; half++) {
            int row = query + row_of(0, 2 * half);
            total[half] = across_lanes<Sum, 4>(total[half]);
            if (threadIdx.x % 4 == 0 && row < work.len)
                attention.log_sums[attention.statistic(work.head, work.start + row)] = base[half] + __log2f(total[half]);
        }
        write_rows(out, __fdividef(1, total[0]), __fdividef(1, total[1]), attention.out, attention.out_stride,
                   work.start + query, work.head * HEAD, work.len - query);
    };
    Forward::run<false>(attention, maps, layout.group(), load, compute);
}
TILE(hopper_forward, OWN_ROWS)
SHARED_BYTES(hopper_forward, Forward::END)
