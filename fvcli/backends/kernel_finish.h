/* From an item's sums to its vector, with an estimate of the error that float32 and the cuts left in it.
 *
 * With z = (x - mean) / deviation, component k's entries of the summed score are
 *
 *     weights    (sum of g - w x the total weight) / sqrt(w)
 *     means      sum of g z / sqrt(w)
 *     variances  sum of g (z^2 - 1) / sqrt(2 w)
 */
#pragma once
#include "kernel_vectors.h"

#define EPSILON 0x1p-24f           /* the most that rounding to float32 changes a number, relatively */
#define SUM_ROUNDING (8 * EPSILON) /* of a sum, relative to the sum of its terms' sizes */

/* Sums of g z^2, averaged over the columns. */
typedef struct {
    float about_mean;
    float handled; /* the size of the terms that led to it, which sets its rounding */
} Squares;

/* Writes component k's means and variances entries (D each). */
INLINE Squares standardise(const Work *work, const Finish *finish, size_t k, float *restrict means,
                           float *restrict variances) {
    const Model *model = work->model;
    const float *firsts = work->sums + 2 * k * work->stride, *seconds = firsts + work->stride;
    const float *shifts = model->standard + 2 * k * model->padded_dims, *inverses = shifts + model->padded_dims;
    const float *varying = finish->varying;
    size_t dims = model->dims;
    float mass = work->mass[k];
    float scale = 1 / model->root_weights[k];
    float about_mean = 0, handled = 0;
#pragma omp simd reduction(+ : about_mean, handled)
    for (size_t d = 0; d < dims; d++) {
        /* z = y + shift, where y = (x - anchor) / deviation is what was summed. */
        float y = firsts[d] * inverses[d];
        float y_squared = seconds[d] * inverses[d] * inverses[d];
        float z = y + mass * shifts[d];
        float z_squared = y_squared + shifts[d] * (y + z);
        float factor = scale * varying[d];
        means[d] = z * factor;
        variances[d] = (z_squared - mass) * factor * (float)M_SQRT1_2;
        about_mean += z_squared;
        handled += y_squared + mass * shifts[d] * shifts[d];
    }
    return (Squares){fabsf(about_mean) / dims, handled / dims};
}

/* The likely error of each of component k's entries, by part. The causes are added as if all pushed the same
 * way, which they do when rows repeat. `lost_share` is the part of a row's posteriors that was dropped. */
INLINE void estimate_errors(const Work *work, const Finish *finish, size_t k, Squares squares,
                            float lost_share, float errors[PARTS]) {
    const Model *model = work->model;
    float mass = work->mass[k], dims = model->dims, temperature = model->temperature;
    float blur = model->blurs[k];

    /* A score is off by a share of its peak and its distance, and by the blur of each column's offset.
     * That moves a posterior by g (1 - g) times as much. What was dropped also goes to the others. */
    float spread = squares.about_mean / higher(mass, FLT_MIN); /* a typical z^2 */
    float size = fabsf(model->peaks[k]) * (float)M_LN2 + dims * spread / (2 * temperature);
    float score_error = EPSILON * (4 + (float)model->rounding * size) + blur * sqrtf(dims * spread) / temperature;
    float moved = work->unsure[k] * score_error + mass * lost_share;
    /* A dropped row's score lay a little more than the cut under a typical row's best, which tells its z^2. */
    float dropped = work->dropped[k];
    float typical_best = work->log2_likelihood / work->total_weight;
    float bits_below = dropped ? model->peaks[k] - (typical_best + work->cuts[k] - 2) : 0;
    float dropped_spread = higher(2 * (float)M_LN2 * temperature * bits_below / dims, 1);
    float row_blur = finish->rounded || model->dense ? blur : 0;
    float sizes = sqrtf(mass * squares.handled); /* the sum of g |z|, or more */

    float scale = 1 / model->root_weights[k];
    errors[WEIGHTS] = scale * (moved + dropped + lower(EPSILON * mass, work->unsure[k]));
    errors[MEANS] = scale * (moved * sqrtf(spread) + dropped * sqrtf(dropped_spread) + SUM_ROUNDING * sizes +
                             row_blur * mass);
    errors[VARIANCES] = scale * (float)M_SQRT1_2 *
                        (moved * (spread + 1) + dropped * (dropped_spread + 1) +
                         SUM_ROUNDING * (squares.handled + mass) + 2 * row_blur * sizes);
}

/* Squared lengths, of the roots and of their errors. */
typedef struct {
    double vector, error;
} Lengths;

/* Takes the signed square roots of `count` entries that are each off by `error`. The root of s moves by
 * error / (2 sqrt|s|), or by sqrt(error) if s is smaller than its error. One formula covers both. */
INLINE void take_roots(float *entries, size_t count, float error, const float *varying, Lengths *lengths) {
    float total = 0, sensitivity = 0;
#pragma omp simd reduction(+ : total, sensitivity)
    for (size_t i = 0; i < count; i++) {
        float size = fabsf(entries[i]);
        total += size;
        sensitivity += varying[i] * rough_inverse(3 * size + error + 1e-30f);
        entries[i] = copysignf(sqrtf(size), entries[i]);
    }
    lengths->vector += total;
    lengths->error += (double)error * error * sensitivity;
}

/* Writes the direction (D) of the item's mean, at the length that its share calls for beside a unit vector:
 * see `Recipe.add_mean`. Returns its squared length. */
INLINE double mean_direction(const Work *work, const Finish *finish, float *direction) {
    const Model *model = work->model;
    double squared_length = 0;
    for (size_t d = 0; d < model->dims; d++) {
        double mean = work->row_sum[d] / work->total_weight + model->origin[d];
        direction[d] = (mean - finish->mean_centre[d]) * finish->mean_scales[d];
        squared_length += (double)direction[d] * direction[d];
    }
    if (squared_length == 0) return 0;
    double wanted = finish->mean_share / (1 - finish->mean_share);
    float scale = sqrt(wanted / squared_length);
    for (size_t d = 0; d < model->dims; d++) direction[d] *= scale;
    return wanted;
}

INLINE float dot_product(const float *a, const float *b, size_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

INLINE void scale_entries(float *from, const float *to, float scale) {
    for (; from < to; from++) *from *= scale;
}

/* Writes the chosen parts to `vector`. For an improved vector, `errors` (1) gets its relative error; for a
 * score, `errors` (PARTS, K) gets that of each component's entries. A row that is not finite makes them NaN. */
STAGE void finish_vector(const Work *work, const Finish *finish, float *vector, float *errors) {
    const Model *model = work->model;
    size_t components = model->components, dims = model->dims;
    const size_t sizes[PARTS] = {1, dims, dims};
    const float one = 1;
    float *starts[PARTS];
    size_t length = 0;
    for (int part = 0; part < PARTS; part++) {
        starts[part] = vector + length;
        length += finish->parts[part] * components * sizes[part];
    }
    double lost_share = 0;
    for (size_t k = 0; k < components; k++) lost_share += work->dropped[k] / work->total_weight;
    float poison = isfinite(work->log2_likelihood) ? 0 : NAN;
    float *direction = work->tile; /* the tile is free by now */
    float *unwanted = work->tile + dims;
    double mean_length = finish->mean_share ? mean_direction(work, finish, direction) : 0;
    double overlap = 0; /* of the roots with the mean's copies */

    Lengths lengths = {0, poison};
    for (size_t k = 0; k < components; k++) {
        float *entries[PARTS];
        for (int part = 0; part < PARTS; part++)
            entries[part] = finish->parts[part] ? starts[part] + k * sizes[part] : unwanted + part * dims;
        double root = model->root_weights[k];
        *entries[WEIGHTS] = work->mass[k] / root - work->total_weight * root;
        bool touched = work->mass[k] != 0;
        Squares squares = {0, 0};
        if (touched) {
            squares = standardise(work, finish, k, entries[MEANS], entries[VARIANCES]);
        } else {
            memset(entries[MEANS], 0, sizeof(float) * dims);
            memset(entries[VARIANCES], 0, sizeof(float) * dims);
        }
        float own_errors[PARTS];
        estimate_errors(work, finish, k, squares, lost_share, own_errors);
        for (int part = 0; part < PARTS; part++) {
            if (!finish->improved)
                errors[part * components + k] = own_errors[part] + poison;
            else if (!finish->parts[part])
                continue;
            else if (part == WEIGHTS)
                take_roots(entries[part], 1, own_errors[part], &one, &lengths);
            else if (touched)
                take_roots(entries[part], dims, own_errors[part], finish->varying, &lengths);
            else
                lengths.error += (double)dims * own_errors[part];
        }
        if (mean_length) overlap += root * dot_product(entries[MEANS], direction, dims);
    }
    if (!finish->improved) return;

    /* The vector is (roots / their length + copies) / whole, where component k's copy is sqrt(w) direction. */
    double roots_length = sqrt(lengths.vector);
    double whole = sqrt(1 + 2 * overlap / roots_length + mean_length);
    float scale = 1 / (roots_length * whole);
    float *scaled = vector;
    if (mean_length) {
        scale_entries(vector, starts[MEANS], scale);
        scaled = starts[MEANS];
        for (size_t k = 0; k < components; k++, scaled += dims) {
            float share = model->root_weights[k] / whole;
            for (size_t d = 0; d < dims; d++) scaled[d] = scaled[d] * scale + share * direction[d];
        }
    }
    scale_entries(scaled, vector + length, scale);
    errors[0] = isfinite(roots_length * whole) ? sqrt(lengths.error) / (roots_length * whole) : NAN;
}
