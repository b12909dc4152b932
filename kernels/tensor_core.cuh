// mma.sync on the 16-bit type TYPE, which the build defines.
//
// With g = lane / 4 and q = lane % 4, a lane holds:
//   a[0..4]  the pairs at (row g, k 2q), (g + 8, 2q), (g, 2q + 8), (g + 8, 2q + 8)
//   b0, b1   the pairs at (k 2q, column g), (2q + 8, g)
//   c[i]     row g + 8 (i / 2), column 2q + i % 2
#pragma once
#include "common.cuh"

constexpr u32 ONES = TYPE == BF16 ? 0x3f803f80 : 0x3c003c00;

#define MMA(type) \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

#define LDMATRIX(mode, to, address) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0,%1,%2,%3},[%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory")

INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (TYPE == BF16) MMA("bf16");
    else MMA("f16");
}
