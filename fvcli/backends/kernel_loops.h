/* The walk over an item's rows. Each kernel_SET.c compiles it for its own instruction set. */
#include "kernel_dense.h"
#include "kernel_finish.h"
#include "kernel_prepare.h"
#include "kernel_sparse.h"

/* The first tile's cuts know nothing of the item and must be low, so that tile is short. */
enum { FIRST_SPARSE_TILE = 32 };

INLINE double row_likelihood(const Work *work, size_t row) {
    return (double)work->best[row] + log2f(work->totals[row]);
}

INLINE void clear_totals(Work *work) {
    size_t width = work->model->padded_components;
    memset(work->mass, 0, sizeof(double) * width);
    memset(work->unsure, 0, sizeof(float) * width);
    memset(work->dropped, 0, sizeof(float) * width);
    memset(work->pairs, 0, sizeof(float) * width);
    memset(work->row_sum, 0, sizeof(double) * work->model->padded_dims);
    work->total_weight = 0;
    work->log2_likelihood = 0;
}

/* What to divide the weights by, to bring them within float32's range. */
INLINE double mean_weight(const Rows *rows) {
    double total = 0;
    for (size_t row = 0; rows->weights && row < rows->count; row++) total += rows->weights[row];
    return total > 0 ? total / rows->count : 1;
}

STAGE void add_rows(Work *work, size_t count) {
    for (size_t d = 0; d < work->model->padded_dims; d += PANEL) {
        float sum[PANEL] = {0};
        for (size_t row = 0; row < count; row++)
#pragma omp simd
            for (int i = 0; i < PANEL; i++)
                sum[i] += work->weights[row] * work->tile[row * work->stride + d + i];
        for (int i = 0; i < PANEL; i++) work->row_sum[d + i] += sum[i];
    }
}

/* Fills the sums in `work`. Its likelihood is not finite if a row is not. */
TARGET static void accumulate(Work *work, Rows rows, float tolerance) {
    bool dense = work->model->dense;
    double unit = mean_weight(&rows);
    clear_totals(work);
    if (!dense || !rows.count)
        memset(work->sums, 0, sizeof(float) * work->model->padded_components * 2 * work->stride);
    for (size_t start = 0, count; start < rows.count; start += count) {
        count = fewer(dense || start ? TILE : FIRST_SPARSE_TILE, rows.count - start);
        for (size_t row = 0; row < count; row++)
            work->weights[row] = rows.weights ? rows.weights[start + row] / unit : 1;
        Rows tile = prepared(work, rows_between(rows, start, start + count));
        if (dense) {
            dense_scores(work, &tile);
            dense_sums(work, count, !start);
        } else {
            choose_cuts(work, start, rows.count, tolerance);
            sparse_sums(work, count, sparse_scores(work, &tile));
        }
        if (work->wants_row_sum) add_rows(work, count);
        double total_weight = 0, likelihood = 0;
        for (size_t row = 0; row < count; row++) {
            total_weight += work->weights[row];
            likelihood += work->weights[row] * row_likelihood(work, row);
        }
        work->total_weight += total_weight;
        work->log2_likelihood += likelihood;
    }
}

TARGET static void assign(Work *work, Rows rows, Assignment assignment) {
    const float CUT = -24; /* a smaller posterior would be rounded out of its row's total */
    clear_totals(work);
    for (size_t k = 0; k < work->model->components; k++) work->cuts[k] = CUT;
    for (size_t row = 0; row < TILE; row++) work->weights[row] = 1;
    for (size_t start = 0; start < rows.count; start += TILE) {
        size_t count = fewer(TILE, rows.count - start);
        Rows tile = rows_between(rows, start, start + count);
        if (work->model->dense) {
            dense_scores(work, &tile);
            dense_best(work, count, assignment.components + start);
        } else {
            sparse_scores(work, &tile);
            sparse_best(work, assignment.components + start);
        }
        for (size_t row = 0; row < count; row++) {
            assignment.posteriors[start + row] = 1 / work->totals[row];
            assignment.likelihoods[start + row] = row_likelihood(work, row);
        }
    }
}

const InstructionSet SET = {SET_NAME, prepare, accumulate, assign, finish_vector};
