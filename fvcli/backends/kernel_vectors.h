/* Arithmetic on a vector of LANES floats. Each instruction set defines:
 *
 *   TARGET                the attribute that lets a function use the set
 *   LARGER(a, b)          the larger in each lane, and b where a is NaN
 *   ROOTS(a)              the square root in each lane
 *   ADD_DOTS(sum, a, b)   multiplies pairs of int16, and adds each pair's two products to a sum
 *   SPREAD(pointer)       optionally, a faster way to put 32 bits in every lane
 *   FROM_HALVES(pointer)  optionally, LANES float16 values as floats
 */
#pragma once
#include "kernel.h"

#define INLINE TARGET static inline __attribute__((always_inline))
#define STAGE TARGET static __attribute__((noinline)) /* so that a profile names it */
#define UNROLLED _Pragma("GCC unroll 16")             /* so that an array stays in registers */
#define AT(pointer) (*(Floats *)(pointer))
#ifndef SPREAD
#define SPREAD(pointer) ((Bits){0} + *(pointer))
#endif

/* Rows or components that go through a product together. Each takes two registers. */
enum { GROUP = LANES == 16 ? 8 : 4 };
/* Adding this leaves the nearest integer in a float's low bits. */
#define ROUNDER 0x1.8p23f
#define SIGN_BIT 0x80000000u

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
typedef union {
    Floats whole;
    Four parts[LANES / 4];
} Fours;
typedef union {
    float value;
    int32_t bits;
} Float;

INLINE Floats all(float value) { return value - (Floats){0}; }
INLINE size_t fewer(size_t a, size_t b) { return a < b ? a : b; }
/* Unlike fmaxf and fminf, these are one instruction. */
INLINE float higher(float a, float b) { return a > b ? a : b; }
INLINE float lower(float a, float b) { return a < b ? a : b; }

/* The first `count` floats at `from`, up to LANES, and then zeros. */
INLINE Floats load_some(const float *from, size_t count) {
    if (count >= LANES) return AT(from);
    if (count == 1) return (Floats){*from}; /* a weights entry: going through memory would stall */
    Floats vector = {0};
    memcpy(&vector, from, sizeof(float) * count);
    return vector;
}

INLINE void store_some(float *to, size_t count, Floats vector) {
    if (count >= LANES)
        AT(to) = vector;
    else
        for (size_t i = 0; i < count; i++) to[i] = vector[i];
}

/* `sum` itself, held in a register. Without this GCC reorders a product's additions, and runs out of them. */
INLINE Floats pinned(Floats sum) {
#ifdef __x86_64__
    __asm__("" : "+v"(sum));
#endif
    return sum;
}

INLINE Four folded(Floats vector) {
    Fours lanes = {vector};
    Four sum = lanes.parts[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += lanes.parts[i];
    return sum;
}

INLINE float sum_of(Floats vector) {
    Four four = folded(vector);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

/* The sum of the lanes of each of four vectors, in fewer steps than one by one. */
INLINE Four sums_of(const Floats vectors[4]) {
    Four a = folded(vectors[0]), b = folded(vectors[1]), c = folded(vectors[2]), d = folded(vectors[3]);
    Four low = (Four){a[0], b[0], a[1], b[1]} + (Four){a[2], b[2], a[3], b[3]};
    Four high = (Four){c[0], d[0], c[1], d[1]} + (Four){c[2], d[2], c[3], d[3]};
    return (Four){low[0], low[1], high[0], high[1]} + (Four){low[2], low[3], high[2], high[3]};
}

INLINE float largest(Floats vector) {
    UNROLLED for (int bit = 0; bit < __builtin_ctz(LANES); bit++) {
        Floats swapped;
        UNROLLED for (int i = 0; i < LANES; i++) swapped[i] = vector[i ^ 1 << bit];
        vector = LARGER(swapped, vector);
    }
    return vector[0];
}

/* 2^t for t <= 0, to 2e-7, and 0 under 2^-100. The nearest integer goes to the exponent, and the rest
 * to a Taylor series. */
INLINE Floats power_of_two(Floats t) {
    Floats whole = t + ROUNDER;
    Floats f = t - (whole - ROUNDER);
    Floats series = ((f * 1.5403530e-4f + 1.3333558e-3f) * f + 9.6181291e-3f) * f + 5.5504109e-2f;
    series = ((series * f + 0.24022651f) * f + 0.69314718f) * f + 1.0f;
    return (Floats)(((Bits)series + ((Bits)whole << 23)) & (Bits)(t > -100.0f));
}

/* A positive float's bits, read as an integer, are nearly 2^23 (its log2 + 127). That gives these four
 * functions to within an eighth, in a step or two. */
INLINE Floats rough_power_of_two(Floats t) {
    return (Floats) __builtin_convertvector(LARGER(t * 0x1p23f + 127 * 0x1p23f, all(0)), Ints);
}
INLINE float rough_log2(float x) { return (Float){x}.bits * 0x1p-23f - 127; }
INLINE Floats rough_root(Floats x) { return (Floats)(((Bits)x >> 1) + 0x1fbd1df5); }
INLINE Floats rough_inverse(Floats x) { return (Floats)(0x7ef311c7 - (Bits)x); }

INLINE float from_half(uint32_t half) {
    uint32_t exponent = half & 0x7c00;
    uint32_t new_bias = exponent == 0x7c00 ? 224u << 23 : 112u << 23; /* infinity and NaN stay so */
    uint32_t normal = ((half & 0x7fff) << 13) + new_bias;
    uint32_t subnormal = (Float){(int)(half & 0x3ff) * 0x1p-24f}.bits;
    uint32_t is_subnormal = -(uint32_t)(exponent == 0); /* a mask, where a branch would not vectorise */
    uint32_t sign = (half & 0x8000) << 16;
    return (Float){.bits = sign | (subnormal & is_subnormal) | (normal & ~is_subnormal)}.value;
}

/* Puts row `row` of the input, less the `origin` if there is one, at `x`, with zeros for padding. */
INLINE void load_row(const Rows *rows, size_t row, size_t dims, const float *origin, float *restrict x) {
    memset(x + padded(dims) - PANEL, 0, sizeof(float) * PANEL);
    if (rows->type == 'f') {
        const float *values = (const float *)rows->values + row * dims;
        for (size_t d = 0; d < dims; d++) x[d] = values[d] - (origin ? origin[d] : 0);
    } else if (rows->type == 'd') {
        const double *values = (const double *)rows->values + row * dims;
        for (size_t d = 0; d < dims; d++) x[d] = values[d] - (origin ? origin[d] : 0);
    } else if (rows->type == 'B') {
        const uint8_t *values = (const uint8_t *)rows->values + row * dims;
        for (size_t d = 0; d < dims; d++) x[d] = values[d] - (origin ? origin[d] : 0);
    } else {
        const uint16_t *values = (const uint16_t *)rows->values + row * dims;
        size_t d = 0;
#ifdef FROM_HALVES
        for (; d + LANES <= dims; d += LANES)
            AT(x + d) = FROM_HALVES(values + d) - (origin ? AT(origin + d) : all(0));
#endif
        for (; d < dims; d++) x[d] = from_half(values[d]) - (origin ? origin[d] : 0);
    }
}

/* Loads the GROUP rows of the tile from `row` on. Those past the input's end repeat its last row. */
INLINE void load_group(Work *work, const Rows *rows, size_t row) {
    const Model *model = work->model;
    const float *varying = work->varying, *mean = model->first_mean;
    for (size_t r = row; r < row + GROUP; r++) {
        float *restrict x = work->tile + r * work->stride;
        load_row(rows, fewer(r, rows->count - 1), model->dims, model->origin, x);
        if (varying) /* by arithmetic, so that a value which is not finite still shows */
            for (size_t d = 0; d < model->dims; d++) x[d] = x[d] * varying[d] + mean[d] * (1 - varying[d]);
    }
    /* Ask for the next group now, so that it arrives while this one is computed. */
    size_t next = (row + GROUP) * rows->row_bytes;
    size_t end = fewer(next + fewer(GROUP * rows->row_bytes, 2048), rows->count * rows->row_bytes);
    for (; next < end; next += sizeof(float) * PANEL) __builtin_prefetch(rows->values + next);
}
