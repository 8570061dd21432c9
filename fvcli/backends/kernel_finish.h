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

#define EPSILON 0x1p-24f /* the most that rounding to float32 changes a number, relatively */

/* For each column of one component. */
typedef struct {
    float *about_mean; /* (D): the sum of g z^2 */
    float *handled;    /* (D): the size of the terms that led to it, which sets its rounding */
} Squares;

/* Writes component k's means and variances entries (D each) and its squares. Returns a typical z^2. */
INLINE float standardise(const Work *work, const Finish *finish, size_t k, float *restrict means,
                         float *restrict variances, Squares squares) {
    const Model *model = work->model;
    const float *firsts = work->sums + 2 * k * work->stride, *seconds = firsts + work->stride;
    const float *shifts = model->standard + 2 * k * model->padded_dims;
    const float *inverses = shifts + model->padded_dims;
    const float *varying = finish->varying;
    size_t dims = model->dims;
    float mass = work->mass[k];
    float scale = 1 / model->root_weights[k];
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t d = 0; d < dims; d++) {
        /* z = y + shift, where y = (x - anchor) / deviation is what was summed. */
        float y = firsts[d] * inverses[d];
        float y_squared = seconds[d] * inverses[d] * inverses[d];
        float shifted = mass * shifts[d];
        float z = y + shifted;
        float z_squared = y_squared + shifts[d] * (y + z);
        float factor = scale * varying[d];
        squares.about_mean[d] = fabsf(z_squared);
        squares.handled[d] = y_squared + shifted * shifts[d];
        means[d] = z * factor;
        variances[d] = (z_squared - mass) * factor * (float)M_SQRT1_2;
        total += fabsf(z_squared);
    }
    return total / dims / higher(mass, FLT_MIN);
}

/* The likely error of a component's entries in one part. It follows each column's own squares, because a
 * column in which every row equals the mean, as a rectified channel may, has next to none. */
typedef struct {
    float least, per_about_mean, per_handled;
} Error;

/* For a vector of the part's entries from column d on, of which `count` exist. */
INLINE Floats entry_errors(int part, Error error, Squares squares, size_t d, size_t count) {
    if (part == WEIGHTS) return all(error.least);
    Floats about_mean = load_some(squares.about_mean + d, count);
    Floats handled = load_some(squares.handled + d, count);
    if (part == MEANS) {
        about_mean = rough_root(about_mean);
        handled = rough_root(handled);
    }
    return error.least + error.per_about_mean * about_mean + error.per_handled * handled;
}

/* For component k, whose typical z^2 is `spread`. The causes are added as if all pushed the same way, which
 * they do when rows repeat. `lost_share` is the part of a row's posteriors that was dropped. */
INLINE void estimate_errors(const Work *work, const Finish *finish, size_t k, float spread, float lost_share,
                            Error errors[PARTS]) {
    const Model *model = work->model;
    float mass = work->mass[k], dims = model->dims, temperature = model->temperature;
    float blur = model->blurs[k];

    /* A score is off by a share of its peak and its distance, and by the blur of each column's offset.
     * That moves a posterior by g (1 - g) times as much. What was dropped also goes to the others. */
    float size = fabsf(model->peaks[k]) * (float)M_LN2 + dims * spread / (2 * temperature);
    float score_error = EPSILON * (4 + (float)model->rounding * size);
    score_error += blur * sqrtf(dims * spread) / temperature;
    float moved_share = work->unsure[k] / higher(mass, FLT_MIN) * score_error + lost_share;

    /* A dropped row's score lay just beyond the cut from a typical row's best, which tells its z^2. */
    float dropped = work->dropped[k];
    float typical_best = work->log2_likelihood / work->total_weight;
    float bits_below = dropped ? model->peaks[k] - (typical_best + work->cuts[k] - 2) : 0;
    float dropped_spread = higher(2 * (float)M_LN2 * temperature * bits_below / dims, 1);

    /* Relative to the sum of its terms' sizes, a sum's rounding grows with the root of the rows in a tile. */
    float sum_rounding = EPSILON * (1 + sqrtf(lower(work->total_weight, TILE)) * 7 / 16);
    float blurred = finish->rounded ? model->row_blurs[k] * mass : 0;
    float scale = 1 / model->root_weights[k];
    errors[WEIGHTS] = (Error){
        .least = scale * (moved_share * mass + dropped + lower(EPSILON * mass, work->unsure[k])),
    };
    float root_mass = sqrtf(mass); /* the sum of g |z| is at most this times the root of the sum of g z^2 */
    errors[MEANS] = (Error){
        .least = scale * (dropped * sqrtf(dropped_spread) + blurred),
        .per_about_mean = scale * root_mass * moved_share,
        .per_handled = scale * root_mass * sum_rounding,
    };
    scale *= (float)M_SQRT1_2;
    errors[VARIANCES] = (Error){
        .least = scale * ((moved_share + sum_rounding) * mass + dropped * (dropped_spread + 1) +
                          2 * blurred * sqrtf(spread)),
        .per_about_mean = scale * moved_share,
        .per_handled = scale * sum_rounding,
    };
}

/* Squared lengths, of the roots and of their errors. */
typedef struct {
    double vector, error;
} Lengths;

/* Takes the signed square roots of a part's `count` entries. The root of s moves by error / (2 sqrt|s|), or
 * by sqrt(error) if s is smaller than its error. One formula covers both. */
INLINE void take_roots(int part, float *entries, size_t count, Error error, Squares squares,
                       const float *varying, Lengths *lengths) {
    Floats total = {0}, squared_error = {0};
    for (size_t d = 0; d < count; d += LANES) {
        Bits entry = (Bits)load_some(entries + d, count - d);
        Floats size = (Floats)(entry & ~SIGN_BIT);
        Floats counted = part == WEIGHTS ? (Floats){1} : load_some(varying + d, count - d);
        Floats own = entry_errors(part, error, squares, d, count - d) * counted;
        total += size;
        squared_error += own * (own * rough_inverse(3 * size + own + 1e-30f));
        store_some(entries + d, count - d, (Floats)((Bits)ROOTS(size) | (entry & SIGN_BIT)));
    }
    lengths->vector += sum_of(total);
    lengths->error += sum_of(squared_error);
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

/* Writes the chosen parts to `vector`. For an improved vector, `errors` gets one relative error; for a
 * score, it gets the error of each entry. A row that is not finite makes them NaN. */
STAGE void finish_vector(const Work *work, const Finish *finish, float *vector, float *errors) {
    const Model *model = work->model;
    size_t components = model->components, dims = model->dims;
    const size_t sizes[PARTS] = {1, dims, dims};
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
    Squares squares = {work->tile + dims, work->tile + 2 * dims};
    float *unwanted = work->tile + 3 * dims;
    double mean_length = finish->mean_share ? mean_direction(work, finish, direction) : 0;
    double overlap = 0; /* of the roots with the mean's copies */

    Lengths lengths = {0, poison};
    for (size_t k = 0; k < components; k++) {
        float *entries[PARTS];
        for (int part = 0; part < PARTS; part++)
            entries[part] = finish->parts[part] ? starts[part] + k * sizes[part] : unwanted + part * dims;
        double root = model->root_weights[k];
        *entries[WEIGHTS] = work->mass[k] / root - work->total_weight * root;
        /* A short item leaves most components untouched, and their zeros need no arithmetic. */
        bool zeros = work->mass[k] == 0 && finish->improved;
        float spread = 0;
        if (zeros) {
            memset(entries[MEANS], 0, sizeof(float) * dims);
            memset(entries[VARIANCES], 0, sizeof(float) * dims);
        } else {
            spread = standardise(work, finish, k, entries[MEANS], entries[VARIANCES], squares);
        }
        Error own_errors[PARTS];
        estimate_errors(work, finish, k, spread, lost_share, own_errors);
        UNROLLED for (int part = 0; part < PARTS; part++) {
            Error error = own_errors[part];
            if (!finish->parts[part]) continue;
            if (!finish->improved) {
                float *restrict out = errors + (entries[part] - vector);
                for (size_t d = 0; d < sizes[part]; d += LANES) {
                    size_t count = sizes[part] - d;
                    store_some(out + d, count, entry_errors(part, error, squares, d, count) + poison);
                }
            } else if (zeros && part != WEIGHTS) {
                lengths.error += (double)dims * error.least;
            } else {
                take_roots(part, entries[part], sizes[part], error, squares, finish->varying, &lengths);
            }
        }
        if (mean_length) overlap += root * dot_product(entries[MEANS], direction, dims);
    }
    if (!finish->improved) return;

    /* The vector is (roots / their length + copies) / whole. Component k's copy is sqrt(w) direction. */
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
