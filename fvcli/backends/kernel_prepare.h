/* The root and the PCA of preprocess.py. Every row goes through the same instructions, so its bytes do not
 * depend on its neighbours, as they would in BLAS. */
#pragma once
#include "kernel_vectors.h"

/* x = sign(x) sqrt(|x| / sum |x|), over `dims` padded columns. A row of zeros stays. */
INLINE void take_root(float *x, size_t dims) {
    Floats sizes = {0};
    for (size_t d = 0; d < dims; d += LANES) sizes += (Floats)((Bits)AT(x + d) & ~SIGN_BIT);
    float sum = sum_of(sizes);
    float scale = isinf(sum) ? NAN : sum ? 1 / sum : 1; /* dividing by infinity would hide the overflow */
    for (size_t d = 0; d < dims; d += LANES) {
        Bits value = (Bits)AT(x + d);
        AT(x + d) = (Floats)((Bits)ROOTS((Floats)(value & ~SIGN_BIT) * scale) | (value & SIGN_BIT));
    }
}

/* Projects GROUP rows at `x` on `vectors` vectors of axes from axis j on, and stores the first `count`. */
INLINE void project(const Steps *steps, const float *x, size_t count, size_t j, int vectors, float *out) {
    size_t input_dims = steps->input_dims, stride = steps->stride, dims = steps->dims;
    size_t panel_size = input_dims * PANEL;
    const float *panel = steps->axes + j / PANEL * panel_size + j % PANEL;
    size_t next = LANES == PANEL ? panel_size : LANES; /* from one vector of axes to the next */
    Floats sums[GROUP][2] = {0};
#pragma GCC unroll 2
    for (size_t d = 0; d < input_dims; d++)
        UNROLLED for (int r = 0; r < GROUP; r++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] += x[r * stride + d] * AT(panel + v * next + d * PANEL);
    float results[GROUP][2 * LANES];
    UNROLLED for (int r = 0; r < GROUP; r++)
        UNROLLED for (int v = 0; v < vectors; v++) AT(results[r] + v * LANES) = sums[r][v];
    for (size_t r = 0; r < fewer(GROUP, count); r++)
        if (j + 2 * LANES <= dims) /* a copy of a known length needs no call */
            memcpy(out + r * dims + j, results[r], sizeof results[r]);
        else
            memcpy(out + r * dims + j, results[r], sizeof(float) * (dims - j));
}

/* Writes the prepared rows to `out` (count, D). One that is not finite, or that overflows, stays so. */
STAGE void prepare(const Steps *steps, Rows rows, float *out) {
    size_t input_dims = steps->input_dims, stride = steps->stride, dims = steps->dims;
    for (size_t start = 0; start < rows.count; start += STRIP, out += STRIP * dims) {
        size_t count = fewer(STRIP, rows.count - start);
        for (size_t row = 0; row < (count + GROUP - 1) / GROUP * GROUP; row++) {
            float *x = steps->strip + row * stride;
            load_row(&rows, start + fewer(row, count - 1), input_dims, NULL, x);
            if (steps->root) take_root(x, padded(input_dims));
            if (steps->origin)
                for (size_t d = 0; d < input_dims; d++) x[d] -= steps->origin[d];
            if (!steps->axes && row < count) memcpy(out + row * dims, x, sizeof(float) * dims);
        }
        for (size_t j = 0; steps->axes && j < dims; j += 2 * LANES)
            for (size_t row = 0; row < count; row += GROUP)
                if (j + LANES < dims)
                    project(steps, steps->strip + row * stride, count - row, j, 2, out + row * dims);
                else
                    project(steps, steps->strip + row * stride, count - row, j, 1, out + row * dims);
    }
}

/* The rows of a tile as the mixture takes them. They are scored while they are still in the cache. */
INLINE Rows prepared(const Work *work, Rows rows) {
    if (!work->steps) return rows;
    flush_subnormals(false); /* the root can make a large number of one */
    prepare(work->steps, rows, work->prepared);
    flush_subnormals(true);
    size_t row_bytes = sizeof(float) * work->model->dims;
    return (Rows){rows.count, row_bytes, 'f', (const char *)work->prepared, rows.weights};
}
