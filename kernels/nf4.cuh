// The 4-bit NormalFloat format: blocks of 64 codes, the first of each two in the high nibble.
#pragma once
#include "common.cuh"

constexpr int BLOCK = 64, GROUP = 256;

struct Levels {
    float of[16];
};

// Scales are plain, or nested when they have codes of their own.
struct Quantized {
    const u8* codes;
    const float* scales;
    const u8* scale_codes;
    const float* scale_map;
    float scale_offset;

    INLINE float nested(u32 code, float group_scale, float offset) const {
        return __fadd_rn(__fmul_rn(scale_map[code], group_scale), offset);
    }

    // Several at once, so that their loads overlap.
    template <int N>
    INLINE void scales_of(const u32 (&blocks)[N], float (&out)[N]) const {
        UNROLL for (int i = 0; i < N; i++) out[i] = scales[scale_codes ? blocks[i] / GROUP : blocks[i]];
        if (!scale_codes) return;
        UNROLL for (int i = 0; i < N; i++) out[i] = nested(scale_codes[blocks[i]], out[i], scale_offset);
    }
};
