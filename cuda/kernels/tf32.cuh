// Products in TF32 on tensor cores, from sm_80.
#pragma once
#include "common.cuh"

// To nearest. A tensor core would cut the bits off, which shrinks every sum.
DEVICE float to_tf32(float value) {
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return __uint_as_float(bits);
}

// Adds 16 x 8 values of `left` times 8 x 8 of `right`. A lane has two neighbouring sums in an upper and a lower row.
DEVICE void multiply_tf32(float* upper, float* lower, const u32 (&left)[4], const u32 (&right)[2]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}
