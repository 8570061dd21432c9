/* The sparse method, for a row that matters to a dozen components out of hundreds.
 *
 * A tile is first screened in 16-bit integers, which bounds every score from both sides at half the
 * cost of float32. Only the pairs that the bounds cannot rule out are scored exactly and summed.
 */
#pragma once
#include "kernel_vectors.h"

/* The cuts for the tile after `done` of an item's `count` rows, from the error that they cause.
 *
 * Component k's entries have a size of about S_k = signal / sqrt(w), where the signal is its mass if that
 * is under 1, or else at least the root of its mass, as the rows' offsets cancel. An error e_k in those
 * entries moves their square roots by e_k / (2 sqrt(S_k)), in a vector of squared length sum(S_k). So the
 * vector's relative error is under `tolerance` if each e_k is under tolerance sqrt(S_k mean(S)).
 *
 * The pairs left out add up to about cut x crowd, where the crowd just under the cut is a fifth of the
 * pairs above it. Each brings its squared offset from the mean, which is large in few dimensions.
 * All this only forecasts. What was really dropped is added up, and kernel_finish.h judges it. */
STAGE void choose_cuts(Work *work, size_t done, size_t count, float tolerance) {
    const float LOWEST = -29; /* at an average weight: enough for a component that an item never touches */
    const float HIGHEST = -4; /* a row's best pair must pass */
    const Model *model = work->model;
    size_t components = model->components;
    float *restrict cuts = work->cuts;
    float growth = done ? (float)count / done : 0;
    float total_size = 0;
#pragma omp simd reduction(+ : total_size)
    for (size_t k = 0; k < components; k++) {
        float mass = (float)work->mass[k] * growth;
        cuts[k] = lower(mass, sqrtf(mass)) / (float)model->root_weights[k]; /* S_k, for now */
        total_size += cuts[k];
    }
    float squared_offset = 1 + 28 * model->temperature / model->dims; /* 14 nats beyond a typical row's */
    float allowance = tolerance * sqrtf(total_size / components) / squared_offset;
    /* Rows that are a small part of their item may each lose more. */
    float leeway = lower(0.5f * rough_log2(count), 2.5f) + (done ? 0 : lower(rough_log2(1 + count / 64), 2));
    float lowest = LOWEST + leeway + 0.5f * rough_log2(components);
    for (size_t k = 0; k < components; k++) {
        float root = model->root_weights[k];
        float crowd = 1 + 0.2f * (work->pairs[k] + 4) * growth;
        float cut = rough_log2(allowance * sqrtf(cuts[k]) * root / crowd);
        cuts[k] = lower(higher(cut, lowest + rough_log2(root)), HIGHEST);
    }
}

/* Writes four rows' terms (u balance, u^2), for u = (x - centre) scale, as pairs of int16 with the length
 * UNIT. Returns the factors that undo that scaling. */
INLINE Four quantise(const Work *work, const float *x, uint32_t *terms) {
    const float *centre = work->model->centre, *scale = work->model->scale;
    size_t dims = work->model->padded_dims, stride = work->stride;
    float balance = work->model->balance;
    Floats squares[4] = {0};
    for (size_t d = 0; d < dims; d += LANES)
        UNROLLED for (int r = 0; r < 4; r++) {
            Floats u = (AT(x + r * stride + d) - AT(centre + d)) * AT(scale + d);
            squares[r] += (u * u) * (u * u + balance * balance);
        }
    Four lengths = sums_of(squares) + 1e-6f;
    for (int r = 0; r < 4; r++) lengths[r] = sqrtf(lengths[r]);
    Four factors = (float)UNIT / lengths;
    for (size_t d = 0; d < dims; d += LANES)
        UNROLLED for (int r = 0; r < 4; r++) {
            Floats u = (AT(x + r * stride + d) - AT(centre + d)) * AT(scale + d);
            Floats scaled = u * factors[r];
            Bits linear = (Bits)(scaled * balance + ROUNDER);
            Bits square = (Bits)(scaled * u + ROUNDER);
            Fours pairs = {(Floats)((linear & 0xffff) | square << 16)};
            UNROLLED for (int i = 0; i < LANES / STEP; i++)
                *(Four *)(terms + (d + i * STEP) * GROUP + r * STEP) = pairs.parts[i];
        }
    return lengths * (1.0f / UNIT);
}

/* For GROUP rows and `vectors` vectors of components from k on, where score = base + length x factor x dot:
 * stores the scores' upper bounds, and raises `least_best` to their lower bounds. */
INLINE void bound(const Work *work, size_t k, int vectors, const float *factors, Floats *least_best) {
    const Model *model = work->model;
    size_t dims = model->screened_dims, width = model->padded_components;
    const uint32_t *terms = work->terms;
    float *uppers = work->scores; /* (GROUP, K') */
    /* Rounding moves each of the two vectors by at most sqrt(2 D) / 2. The rest covers float32. */
    int32_t slack = UNIT * (sqrtf(2.0f * dims) + 0.1f) + dims;
    size_t panel_size = dims * PANEL;
    const int32_t *panel = model->coefficients + k / PANEL * panel_size + k % PANEL;
    size_t next = LANES == PANEL ? panel_size : LANES; /* from one vector of components to the next */
    Ints dots[GROUP][2];
    UNROLLED for (int r = 0; r < GROUP; r++) dots[r][0] = dots[r][1] = (Ints){0} + slack;
    for (size_t d = 0; d < dims; d += STEP)
        UNROLLED for (int i = 0; i < STEP; i++)
            UNROLLED for (int r = 0; r < GROUP; r++) {
                Bits term = (Bits)SPREAD(terms + d * GROUP + r * STEP + i);
                UNROLLED for (int v = 0; v < vectors; v++) {
                    Ints coefficients = *(const Ints *)(panel + v * next + (d + i) * PANEL);
                    dots[r][v] = (Ints)pinned((Floats)ADD_DOTS(dots[r][v], term, coefficients));
                }
            }
    UNROLLED for (int v = 0; v < vectors; v++, k += LANES) {
        Floats base = AT(model->bases + k), length = AT(model->lengths + k);
        UNROLLED for (int r = 0; r < GROUP; r++) {
            Floats unit = length * factors[r];
            Floats upper = __builtin_convertvector(dots[r][v], Floats) * unit + base;
            AT(uppers + r * width + k) = upper;
            least_best[r] = LARGER(upper - 2.0f * slack * unit, least_best[r]);
        }
    }
}

/* Marks which pairs of the GROUP rows from `row` on may reach their cut, and adds up the others.
 * A pair's weighted posterior is at most 2^(its upper bound - its row's floor). */
INLINE void keep(const Work *work, size_t row, const float *floors) {
    size_t width = work->model->padded_components;
    const float *uppers = work->scores, *cuts = work->cuts;
    uint32_t *kept = work->kept + row / 32 * width;
    float *dropped = work->dropped;
    for (size_t k = 0; k < width; k += LANES) {
        Bits bits = {0};
        Floats lost = AT(dropped + k);
        UNROLLED for (int r = 0; r < GROUP; r++) {
            Floats posterior = AT(uppers + r * width + k) - floors[r]; /* its log2 */
            Bits passes = (Bits)(posterior >= AT(cuts + k));
            bits |= passes & 1u << r;
            lost += (Floats)(~passes & (Bits)rough_power_of_two(posterior));
        }
        *(Bits *)(kept + k) |= bits << row % 32;
        AT(dropped + k) = lost;
    }
}

/* Loads the tile's rows, and sets work->kept. A row that is not finite keeps nothing. */
STAGE void screen(Work *work, const Rows *rows) {
    size_t count = rows->count, width = work->model->padded_components, stride = work->stride;
    memset(work->kept, 0, (count + 63) / 64 * sizeof(uint64_t) * width);
    for (size_t row = 0; row < count; row += GROUP) {
        float factors[GROUP], floors[GROUP];
        Floats least_best[GROUP];
        load_group(work, rows, row);
        for (int r = 0; r < GROUP; r += 4)
            *(Four *)(factors + r) = quantise(work, work->tile + (row + r) * stride, work->terms + r * STEP);
        for (int r = 0; r < GROUP; r++) least_best[r] = all(-INFINITY);
        size_t k = 0;
        for (; k + 2 * LANES <= width; k += 2 * LANES) bound(work, k, 2, factors, least_best);
        if (k < width) bound(work, k, 1, factors, least_best);
        for (int r = 0; r < GROUP; r++) {
            floors[r] = INFINITY;
            if (row + r < count && isfinite(factors[r]))
                floors[r] = largest(least_best[r]) - rough_log2(higher(work->weights[row + r], 1));
        }
        keep(work, row, floors);
    }
}

/* Lists the kept pairs component by component. Returns how many there are. */
STAGE size_t list_pairs(const Work *work, size_t count) {
    size_t width = work->model->padded_components, pairs = 0;
    uint32_t *restrict rows = work->pair_rows;
    for (size_t k = 0; k < work->model->components; k++) {
        size_t first = pairs;
        for (uint32_t row = 0; row < count; row += 64) {
            const uint32_t *kept = work->kept + row / 32 * width + k;
            uint64_t bits = kept[0] | (uint64_t)kept[width] << 32;
            uint32_t *next = rows + pairs;
            pairs += __builtin_popcountll(bits);
            do /* eight at a time, needed or not: a wrong guess of where the loop ends costs more */
                UNROLLED for (int i = 0; i < 8; i++, bits &= bits - 1)
                    *next++ = row + __builtin_ctzll(bits | 1ull << 63);
            while (bits);
        }
        work->ends[k] = pairs;
        work->pairs[k] += pairs - first;
    }
    memset(rows + pairs, 0, 4 * sizeof *rows);
    return pairs;
}

/* score = peak - sum of precision (x - anchor)^2, in which nothing cancels. */
STAGE void score_pairs(const Work *work) {
    const Model *model = work->model;
    size_t dims = model->padded_dims, stride = work->stride;
    const uint32_t *rows = work->pair_rows;
    const float *tile = work->tile;
    float *scores = work->scores;
    for (size_t k = 0, pair = 0; k < model->components; pair = work->ends[k++]) {
        const float *anchor = model->gaussians + 2 * k * dims, *precision = anchor + dims;
        float peak = model->peaks[k];
        /* Four at a time. Those past the component's end are scored again with the next one. */
        for (size_t end = work->ends[k]; pair < end; pair += 4) {
            Floats distances[4] = {0};
            for (size_t d = 0; d < dims; d += LANES)
                UNROLLED for (int i = 0; i < 4; i++) {
                    Floats offset = AT(tile + rows[pair + i] * stride + d) - AT(anchor + d);
                    distances[i] += offset * AT(precision + d) * offset;
                }
            *(Four *)(scores + pair) = peak - sums_of(distances);
        }
    }
}

/* Sets each row's best score and its total, and turns each score into 2^(score - best). */
STAGE void exponentiate_pairs(Work *work, size_t count, size_t pairs) {
    const uint32_t *rows = work->pair_rows;
    float *restrict scores = work->scores, *restrict best = work->best, *restrict totals = work->totals;
    for (size_t row = 0; row < count; row++) {
        best[row] = -INFINITY;
        totals[row] = 0;
    }
    for (size_t pair = 0; pair < pairs; pair++) best[rows[pair]] = higher(scores[pair], best[rows[pair]]);
    for (size_t pair = 0; pair < pairs; pair++) scores[pair] -= best[rows[pair]];
    memset(scores + pairs, 0, sizeof(Floats));
    for (size_t pair = 0; pair < pairs; pair += LANES) AT(scores + pair) = power_of_two(AT(scores + pair));
    for (size_t pair = 0; pair < pairs; pair++) totals[rows[pair]] += scores[pair];
}

/* Scores one tile. Returns how many pairs it kept. */
INLINE size_t sparse_scores(Work *work, const Rows *rows) {
    screen(work, rows);
    size_t pairs = list_pairs(work, rows->count);
    score_pairs(work);
    exponentiate_pairs(work, rows->count, pairs);
    return pairs;
}

/* Adds component k's pairs, from `pair` on, to `vectors` vectors of its sums, from column d on. */
INLINE void add_pairs(const Work *work, size_t k, size_t pair, size_t d, int vectors) {
    size_t dims = work->model->padded_dims;
    const float *anchors = work->model->gaussians + 2 * k * dims + d;
    const float *columns = work->tile + d, *posteriors = work->scores, *pair_unsure = work->pair_unsure;
    const uint32_t *rows = work->pair_rows;
    Floats first[4] = {0}, second[4] = {0};
    double mass = 0;
    float unsure = 0;
    for (size_t end = work->ends[k], stride = work->stride; pair < end; pair++) {
        const float *x = columns + rows[pair] * stride;
        float g = posteriors[pair];
        if (d == 0) {
            mass += g;
            unsure += pair_unsure[pair];
        }
        UNROLLED for (int v = 0; v < vectors; v++) {
            Floats offset = AT(x + v * LANES) - AT(anchors + v * LANES);
            Floats weighted = g * offset;
            first[v] += weighted;
            second[v] += weighted * offset;
        }
    }
    work->mass[k] += mass;
    work->unsure[k] += unsure;
    float *firsts = work->sums + 2 * k * work->stride + d, *seconds = firsts + work->stride;
    UNROLLED for (int v = 0; v < vectors; v++) {
        AT(firsts + v * LANES) += first[v];
        AT(seconds + v * LANES) += second[v];
    }
}

/* Adds a scored tile to the sums, one component at a time, so that its sums stay in registers. */
STAGE void sparse_sums(Work *work, size_t count, size_t pairs) {
    size_t dims = work->model->padded_dims;
    float shares[TILE];
    for (size_t row = 0; row < count; row++) shares[row] = 1 / work->totals[row];
    const uint32_t *rows = work->pair_rows;
    float *restrict scores = work->scores, *restrict unsure = work->pair_unsure;
    for (size_t pair = 0; pair < pairs; pair++) {
        float posterior = scores[pair] * shares[rows[pair]];
        scores[pair] = posterior * work->weights[rows[pair]];
        unsure[pair] = scores[pair] * (1 - posterior);
    }
    for (size_t k = 0, pair = 0; k < work->model->components; pair = work->ends[k++]) {
        if (pair == work->ends[k]) continue;
        size_t d = 0;
        for (; d + 4 * LANES <= dims; d += 4 * LANES) add_pairs(work, k, pair, d, 4);
        for (; d < dims; d += PANEL) add_pairs(work, k, pair, d, PANEL / LANES);
    }
}

/* For each row of a scored tile, the first component with its best score. */
STAGE void sparse_best(const Work *work, int64_t *components) {
    for (size_t k = work->model->components; k-- > 0;)
        for (size_t pair = k ? work->ends[k - 1] : 0; pair < work->ends[k]; pair++)
            if (work->scores[pair] == 1) components[work->pair_rows[pair]] = k;
}
