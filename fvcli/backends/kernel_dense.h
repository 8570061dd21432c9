/* The dense method, for a row that matters to most components: few components, or a high temperature.
 * The scores and the sums are each a matrix product, in tiles that stay in the first-level cache. */
#pragma once
#include "kernel_vectors.h"

enum { DEPTH = 128 }; /* columns scored together: a panel's coefficients for them take 16 KB */

/* Takes the sum of (a x - b)^2, over `depth` columns from d on, off the scores of the GROUP rows from `row`
 * and `vectors` vectors of components from k. That costs the same two multiply-adds as the expanded square,
 * and does not cancel. */
INLINE void subtract_distances(const Work *work, size_t row, size_t k, int vectors, size_t d, size_t depth) {
    const Model *model = work->model;
    size_t stride = work->stride, width = model->padded_components;
    const float *x = work->tile + row * stride + d;
    size_t panel_size = model->dims * 2 * PANEL;
    const float *panel = model->panels + k / PANEL * panel_size + d * 2 * PANEL + k % PANEL;
    size_t next = LANES == PANEL ? panel_size : LANES; /* from one vector of components to the next */
    Floats distances[GROUP][2] = {0};
#pragma GCC unroll 2
    for (size_t i = 0; i < depth; i++)
        UNROLLED for (int r = 0; r < GROUP; r++)
            UNROLLED for (int v = 0; v < vectors; v++) {
                const float *a = panel + v * next + i * 2 * PANEL, *b = a + PANEL;
                Floats offset = AT(a) * x[r * stride + i] - AT(b);
                distances[r][v] += offset * offset;
            }
    float *scores = work->scores + row * width + k;
    UNROLLED for (int r = 0; r < GROUP; r++)
        UNROLLED for (int v = 0; v < vectors; v++) AT(scores + r * width + v * LANES) -= distances[r][v];
}

/* Sets each row's best score and its total, and turns each score into 2^(score - best). */
STAGE void exponentiate_rows(Work *work, size_t count) {
    size_t width = work->model->padded_components;
    for (size_t row = 0; row < count; row++) {
        float *scores = work->scores + row * width;
        Floats best = all(-INFINITY), total = all(0);
        for (size_t k = 0; k < width; k += LANES) best = LARGER(AT(scores + k), best);
        work->best[row] = largest(best);
        for (size_t k = 0; k < width; k += LANES) {
            AT(scores + k) = power_of_two(AT(scores + k) - work->best[row]);
            total += AT(scores + k);
        }
        work->totals[row] = sum_of(total);
    }
}

/* Loads the tile's rows, and scores them into work->scores (TILE, K'). */
STAGE void dense_scores(Work *work, const Rows *rows) {
    const Model *model = work->model;
    size_t count = rows->count, width = model->padded_components;
    for (size_t row = 0; row < count; row += GROUP) {
        load_group(work, rows, row);
        for (size_t r = row; r < row + GROUP; r++)
            memcpy(work->scores + r * width, model->peaks, sizeof(float) * width);
    }
    for (size_t d = 0; d < model->dims; d += DEPTH) {
        size_t depth = fewer(DEPTH, model->dims - d), k = 0;
        for (; k + LANES < model->components; k += 2 * LANES)
            for (size_t row = 0; row < count; row += GROUP) subtract_distances(work, row, k, 2, d, depth);
        if (k < model->components)
            for (size_t row = 0; row < count; row += GROUP) subtract_distances(work, row, k, 1, d, depth);
    }
    exponentiate_rows(work, count);
}

/* Writes the weighted posteriors in the order in which add_columns reads them, and adds up their mass. */
STAGE void pack_posteriors(Work *work, size_t count) {
    size_t width = work->model->padded_components;
    float shares[TILE];
    for (size_t row = 0; row < count; row++) shares[row] = 1 / work->totals[row];
    for (size_t k = 0; k < work->model->components; k += GROUP) {
        float *restrict packed = work->posteriors + k * TILE;
        double mass[GROUP] = {0};
        float unsure[GROUP] = {0};
        for (size_t row = 0; row < count; row++)
#pragma omp simd
            for (int i = 0; i < GROUP; i++) {
                float posterior = work->scores[row * width + k + i] * shares[row];
                float g = posterior * work->weights[row];
                packed[row * GROUP + i] = g;
                mass[i] += g;
                unsure[i] += g * (1 - posterior);
            }
        for (int i = 0; i < GROUP; i++) {
            work->mass[k + i] += mass[i];
            work->unsure[k + i] += unsure[i];
        }
    }
}

/* Adds `columns` (count, 2, LANES), which are those from d on, to the sums of GROUP components from k on. */
INLINE void add_columns(const Work *work, const float *columns, size_t count, size_t k, size_t d,
                        bool first) {
    const float *posteriors = work->posteriors + k * TILE;
    size_t stride = work->stride;
    float *sums = work->sums + 2 * k * stride + d; /* past the last component they are padding */
    UNROLLED for (int line = 0; line < 2 * GROUP; line++) __builtin_prefetch(sums + line * stride + LANES, 1);
    Floats added[2 * GROUP] = {0};
#pragma GCC unroll 2
    for (size_t row = 0; row < count; row++)
        UNROLLED for (int line = 0; line < 2 * GROUP; line++)
            added[line] += posteriors[row * GROUP + line / 2] * AT(columns + (2 * row + line % 2) * LANES);
    UNROLLED for (int line = 0; line < 2 * GROUP; line++) {
        if (!first) added[line] += AT(sums + line * stride);
        AT(sums + line * stride) = added[line];
    }
}

/* Adds a scored tile to the sums. An item's `first` tile overwrites them, which saves clearing them. */
STAGE void dense_sums(Work *work, size_t count, bool first) {
    pack_posteriors(work, count);
    size_t dims = work->model->dims, stride = work->stride;
    /* A short tile takes more columns at a time, and so writes whole cache lines of the sums. */
    size_t width = TILE / count * LANES;
    for (size_t start = 0; start < dims; start += width) {
        size_t stop = fewer(start + width, dims);
        float *columns = work->columns;
        for (size_t d = start; d < stop; d += LANES)
            for (size_t row = 0; row < count; row++, columns += 2 * LANES) {
                Floats x = AT(work->tile + row * stride + d);
                AT(columns) = x;
                AT(columns + LANES) = x * x;
            }
        for (size_t k = 0; k < work->model->components; k += GROUP)
            for (size_t d = start; d < stop; d += LANES)
                add_columns(work, work->columns + (d - start) * 2 * count, count, k, d, first);
    }
}

/* For each row of a scored tile, the first component with its best score. */
STAGE void dense_best(const Work *work, size_t count, int64_t *components) {
    for (size_t row = 0; row < count; row++)
        for (size_t k = work->model->components; k-- > 0;)
            if (work->scores[row * work->model->padded_components + k] == 1) components[row] = k;
}
