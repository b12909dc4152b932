// Assigns tiles to persistent blocks. Every block works out its own tiles from the spans.
//
// A tile's depth counts the tiles of its sequence that it meets besides itself, so it measures its
// work. Tiles go out deepest first, to the blocks in one order and then in the other, which evens the
// load. Heads are assigned a section at a time, so that blocks which run together find what they
// stream in the L2 cache. Each section starts at another block, or the same ones would always get
// the deepest tiles.
#pragma once
#include "attention.cuh"

// With fewer the load grows uneven, and with more the blocks share less.
constexpr u32 ROUNDS_IN_SECTION = 4;

// A whole warp runs this, with a span to each lane.
template <int ROWS>
struct Schedule {
    const Attention& attention;

    INLINE int tiles_of(int span) const {
        return span < attention.span_count ? u32(attention.spans[span].len + ROWS - 1) / ROWS : 0;
    }

    // How many tiles of one head are at least this deep.
    INLINE int tiles_from(int depth) const {
        int count = 0;
        ROLLED for (int first = 0; first < attention.span_count; first += 32)
            count += max(tiles_of(first + threadIdx.x % 32) - depth, 0);
        UNROLL for (int step = 16; step > 0; step /= 2) count += __shfl_xor_sync(ALL_LANES, count, step);
        return __shfl_sync(ALL_LANES, count, 0);
    }

    // The span and the depth of the tile that has `rank` others before it.
    INLINE int2 find(int rank) const {
        int depth = 0, deeper = 0;
        ROLLED for (int too_deep = attention.queries / ROWS + 1; too_deep - depth > 1;) {
            int middle = (depth + too_deep) / 2, count = tiles_from(middle);
            if (count > rank) depth = middle;
            else too_deep = middle, deeper = count;
        }
        rank -= deeper;
        ROLLED for (int first = 0; first < attention.span_count; first += 32) {
            u32 lane = threadIdx.x % 32, deep = __ballot_sync(ALL_LANES, tiles_of(first + lane) > depth);
            u32 passed = __ballot_sync(ALL_LANES, __popc(deep << (31 - lane)) <= rank);
            if (passed != ALL_LANES) return {first + __popc(passed), depth};
            rank -= __popc(deep);
        }
        return {0, 0};
    }

    // Calls `visit(span, depth, head)` for each of this block's tiles.
    template <class Visit>
    INLINE void assign(u32 heads, Visit visit) const {
        u32 tiles = tiles_from(0), blocks = gridDim.x, per_section = ROUNDS_IN_SECTION * blocks;
        u32 sections = max((tiles * heads + per_section / 2) / per_section, 1), widest = (heads + sections - 1) / sections;
        ROLLED for (u32 first_head = 0; first_head < heads; first_head += widest) {
            u32 width = min(widest, heads - first_head), position = (blockIdx.x + first_head * blocks / heads) % blocks;
            ROLLED for (u32 item = position; item < tiles * width; item += 2 * position + 1) {
                int2 found = find(item / width);
                visit(attention.spans[found.x], found.y, first_head + item % width);
                position = blocks - 1 - position;
            }
        }
    }
};
