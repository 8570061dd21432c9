/* The kernel's arithmetic, on vectors of LANES floats. kernel.c includes it once per instruction set. */

#define Floats NAMED(Floats)
#define Ints NAMED(Ints)
#define Bits NAMED(Bits)
#define INLINE TARGET static inline __attribute__((always_inline))
#define STAGE TARGET static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 8") /* so that an array stays in registers */
#define AT(pointer) (*(Floats *)(pointer))
#define GROUP (LANES == 16 ? 8 : 4) /* rows screened together, two registers each */
#define ROUNDER 0x1.8p23f           /* adding it leaves the nearest integer in a float's low bits */

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE Floats NAMED(larger)(Floats a, Floats b) {
    Ints first = a > b;
    return (Floats)((first & (Ints)a) | (~first & (Ints)b));
}

/* The sum of the lanes of each of four vectors. */
INLINE Four NAMED(sums)(const Floats *vectors) {
    Four s[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        union { Floats whole; Four part[LANES / 4]; } v = {vectors[i]};
        s[i] = v.part[0];
        UNROLLED for (int j = 1; j < LANES / 4; j++) s[i] += v.part[j];
    }
    Four low = (Four){s[0][0], s[1][0], s[0][1], s[1][1]} + (Four){s[0][2], s[1][2], s[0][3], s[1][3]};
    Four high = (Four){s[2][0], s[3][0], s[2][1], s[3][1]} + (Four){s[2][2], s[3][2], s[2][3], s[3][3]};
    return (Four){low[0], low[1], high[0], high[1]} + (Four){low[2], low[3], high[2], high[3]};
}

INLINE float NAMED(largest)(Floats vector) {
    float lanes[LANES], top = -INFINITY;
    AT(lanes) = vector;
#pragma omp simd reduction(max : top)
    for (int i = 0; i < LANES; i++) top = lanes[i] > top ? lanes[i] : top;
    return top;
}

/* 2^t for t <= 0, to 2e-7: the nearest integer goes to the exponent, the rest to a Taylor series. */
INLINE Floats NAMED(power_of_two)(Floats t) {
    t = NAMED(larger)(t, (Floats){0} - 120.0f);
    Floats whole = t + ROUNDER, f = t - (whole - ROUNDER);
    Floats p = ((f * 1.5403530e-4f + 1.3333558e-3f) * f + 9.6181291e-3f) * f + 5.5504109e-2f;
    p = ((p * f + 0.24022651f) * f + 0.69314718f) * f + 1.0f;
    return (Floats)((Bits)p + ((Bits)whole << 23));
}

INLINE float NAMED(from_half)(uint32_t half) {
    union { uint32_t bits; float value; } normal, tiny = {.value = (int)(half & 0x3ff) * 0x1p-24f};
    uint32_t exponent = half & 0x7c00, is_tiny = -(uint32_t)(exponent == 0);
    normal.bits = ((half & 0x7fff) << 13) + (exponent == 0x7c00 ? 224u << 23 : 112u << 23);
    normal.bits = (tiny.bits & is_tiny) | (normal.bits & ~is_tiny) | (half & 0x8000) << 16;
    return normal.value;
}

/* Converts row `source` of the input into the tile. Rows past the end repeat the last one. */
INLINE void NAMED(load)(const Job *job, size_t source, float *restrict x) {
    size_t dims = job->dims, start = (source < job->count ? source : job->count - 1) * dims;
    memset(x + job->padded_dims - PANEL, 0, sizeof(float) * PANEL);
    if (job->type == 'f')
        for (size_t d = 0; d < dims; d++) x[d] = ((const float *)job->rows)[start + d];
    else if (job->type == 'e')
        for (size_t d = 0; d < dims; d++) x[d] = NAMED(from_half)(((const uint16_t *)job->rows)[start + d]);
    else
        for (size_t d = 0; d < dims; d++) x[d] = ((const uint8_t *)job->rows)[start + d];
}

/* Writes four rows' terms as pairs of int16 with the length UNIT. Returns the factors that undo that. */
INLINE Four NAMED(quantise)(const Job *job, const float *x, uint32_t *terms) {
    size_t dims = job->padded_dims, stride = job->stride;
    const float *centre = job->screen + 2 * job->padded_components, *scale = centre + dims;
    float balance = job->balance;
    Floats squares[4] = {0};
    for (size_t d = 0; d < dims; d += LANES)
        UNROLLED for (int r = 0; r < 4; r++) {
            Floats u = (AT(x + r * stride + d) - AT(centre + d)) * AT(scale + d);
            squares[r] += (u * u) * (u * u + balance * balance);
        }
    Four lengths = NAMED(sums)(squares) + 1e-6f;
    for (int r = 0; r < 4; r++) lengths[r] = sqrtf(lengths[r]);
    Four factors = (float)UNIT / lengths;
    for (size_t d = 0; d < dims; d += LANES)
        UNROLLED for (int r = 0; r < 4; r++) {
            Floats u = (AT(x + r * stride + d) - AT(centre + d)) * AT(scale + d), scaled = u * factors[r];
            Bits linear = (Bits)(scaled * balance + ROUNDER), square = (Bits)(scaled * u + ROUNDER);
            *(Bits *)(terms + r * stride + d) = (linear & 0xffff) | square << 16;
        }
    return lengths * (1.0f / UNIT);
}

/* For GROUP rows and `vectors` vectors of components from k on: stores the upper bounds of the scores,
 * less the cuts, and raises `least_best` to the lower bounds. */
INLINE void NAMED(bound)(const Job *job, size_t k, int vectors, const float *factors, Floats *least_best) {
    size_t dims = job->dims, stride = job->stride, width = job->padded_components;
    const uint32_t *terms = job->terms;
    const Ints *panels[2];
    Ints dots[GROUP][2];
    UNROLLED for (int v = 0; v < vectors; v++) {
        size_t first = k + v * LANES;
        panels[v] = (const Ints *)(job->coefficients + first / PANEL * dims * PANEL + first % PANEL);
        UNROLLED for (int r = 0; r < GROUP; r++) dots[r][v] = (Ints){0};
    }
    for (size_t d = 0; d < dims; d++)
        UNROLLED for (int r = 0; r < GROUP; r++) {
            Bits term = (Bits){0} + terms[r * stride + d];
            UNROLLED for (int v = 0; v < vectors; v++)
                dots[r][v] = (Ints)ADD_DOTS(dots[r][v], term, panels[v][d * (PANEL / LANES)]);
        }
    /* Rounding moves each of the two vectors by at most sqrt(2 dims) / 2. The rest covers float32. */
    float slack = UNIT * (sqrtf(2.0f * dims) + 0.1f) + dims;
    UNROLLED for (int v = 0; v < vectors; v++, k += LANES) {
        Floats base = AT(job->screen + k), length = AT(job->screen + width + k);
        Floats over_cut = base - AT(job->cuts + k);
        UNROLLED for (int r = 0; r < GROUP; r++) {
            Floats dot = __builtin_convertvector(dots[r][v], Floats), unit = length * factors[r];
            AT(job->pair_scores + r * width + k) = (dot + slack) * unit + over_cut;
            least_best[r] = NAMED(larger)((dot - slack) * unit + base, least_best[r]);
        }
    }
}

/* Loads the tile of `count` rows from `start`, and sets job->kept. A row that is not finite keeps nothing. */
STAGE void NAMED(screen)(const Job *job, size_t start, size_t count) {
    size_t width = job->padded_components, stride = job->stride;
    memset(job->kept, 0, TILE / 8 * width);
    for (size_t row = 0; row < count; row += GROUP) {
        float factors[GROUP], floors[GROUP], *x = job->tile + row * stride;
        Floats least_best[GROUP];
        for (int r = 0; r < GROUP; r++) NAMED(load)(job, start + row + r, x + r * stride);
        for (int r = 0; r < GROUP; r += 4)
            *(Four *)(factors + r) = NAMED(quantise)(job, x + r * stride, job->terms + r * stride);
        for (int r = 0; r < GROUP; r++) least_best[r] = (Floats){0} - INFINITY;
        size_t k = 0;
        for (; k + 2 * LANES <= width; k += 2 * LANES) NAMED(bound)(job, k, 2, factors, least_best);
        if (k < width) NAMED(bound)(job, k, 1, factors, least_best);
        for (int r = 0; r < GROUP; r++)
            floors[r] = row + r < count && isfinite(factors[r]) ? NAMED(largest)(least_best[r]) : NAN;
        for (k = 0; k < width; k += LANES) {
            Bits bits = {0};
            for (int r = 0; r < GROUP; r++)
                bits |= (Bits)(AT(job->pair_scores + r * width + k) >= floors[r]) & 1u << r;
            *(Bits *)(job->kept + row / 32 * width + k) |= bits << row % 32;
        }
    }
}

/* Lists the pairs component by component, with their exact scores. `best` gets each row's highest. */
STAGE size_t NAMED(score)(const Job *job, float *restrict best) {
    size_t dims = job->padded_dims, width = job->padded_components, stride = job->stride, pairs = 0;
    uint32_t *restrict rows = job->pair_rows;
    float *restrict scores = job->pair_scores;
    for (size_t k = 0; k < job->components; k++) {
        for (int row = 0; row < TILE; row += 64) {
            const uint32_t *kept = job->kept + row / 32 * width + k;
            uint64_t bits = kept[0] | (uint64_t)kept[width] << 32;
            uint32_t *next = rows + pairs;
            pairs += __builtin_popcountll(bits);
            do /* eight at a time, needed or not: a wrong guess of where the loop ends costs more */
                UNROLLED for (int i = 0; i < 8; i++, bits &= bits - 1)
                    *next++ = row + __builtin_ctzll(bits | 1ull << 63);
            while (bits);
        }
        job->ends[k] = pairs;
    }
    memset(rows + pairs, 0, 4 * sizeof *rows);
    for (size_t k = 0, pair = 0; k < job->components; pair = job->ends[k++]) {
        const float *anchor = job->gaussians + 2 * k * dims, *precision = anchor + dims, peak = job->peaks[k];
        /* Four at a time. Those past the component's end are scored again with the next one. */
        for (; pair < job->ends[k]; pair += 4) {
            Floats distance[4] = {0};
            for (size_t d = 0; d < dims; d += LANES)
                UNROLLED for (int i = 0; i < 4; i++) {
                    Floats offset = AT(job->tile + rows[pair + i] * stride + d) - AT(anchor + d);
                    distance[i] += offset * AT(precision + d) * offset;
                }
            *(Four *)(scores + pair) = peak - NAMED(sums)(distance);
        }
    }
    for (size_t pair = 0; pair < pairs; pair++)
        best[rows[pair]] = scores[pair] > best[rows[pair]] ? scores[pair] : best[rows[pair]];
    return pairs;
}

/* Turns the scores into powers. Times its row's entry in `shares`, each is a weighted posterior. */
STAGE void NAMED(softmax)(Job *job, size_t start, size_t count, size_t pairs, const float *best,
                          float *restrict shares) {
    float totals[TILE] = {0}, *restrict scores = job->pair_scores;
    const uint32_t *rows = job->pair_rows;
    for (size_t pair = 0; pair < pairs; pair++) scores[pair] -= best[rows[pair]];
    for (size_t pair = pairs; pair % LANES; pair++) scores[pair] = 0;
    for (size_t pair = 0; pair < pairs; pair += LANES)
        AT(scores + pair) = NAMED(power_of_two)(AT(scores + pair));
    for (size_t pair = 0; pair < pairs; pair++) totals[rows[pair]] += scores[pair];
    for (size_t row = 0; row < count; row++) {
        float weight = job->weights ? job->weights[start + row] : 1;
        shares[row] = weight / totals[row];
        job->log2_likelihood += weight * ((double)best[row] + log2f(totals[row]));
    }
}

/* Adds component k's pairs to `vectors` vectors of its sums, from dimension d on. */
INLINE void NAMED(add)(const Job *job, size_t k, size_t pair, size_t d, int vectors, const float *shares) {
    size_t dims = job->padded_dims;
    Floats anchor[4], first[4] = {0}, second[4] = {0};
    double mass = 0;
    for (int v = 0; v < vectors; v++) anchor[v] = AT(job->gaussians + 2 * k * dims + d + v * LANES);
    for (; pair < job->ends[k]; pair++) {
        const float *x = job->tile + job->pair_rows[pair] * job->stride + d;
        float g = job->pair_scores[pair] * shares[job->pair_rows[pair]];
        mass += g;
        for (int v = 0; v < vectors; v++) {
            Floats offset = AT(x + v * LANES) - anchor[v];
            first[v] += g * offset;
            second[v] += g * (offset * offset);
        }
    }
    if (d == 0) job->mass[k] += mass;
    for (int v = 0; v < vectors; v++) {
        double *restrict sums = job->sums + 2 * k * dims + d + v * LANES, *restrict squares = sums + dims;
        float a[LANES], b[LANES];
        AT(a) = first[v], AT(b) = second[v];
#pragma omp simd
        for (int i = 0; i < LANES; i++) sums[i] += a[i], squares[i] += b[i];
    }
}

/* One component at a time, so that its sums stay in registers for a whole tile. */
STAGE void NAMED(add_tile)(const Job *job, const float *shares) {
    for (size_t k = 0, pair = 0; k < job->components; pair = job->ends[k++]) {
        if (pair == job->ends[k]) continue;
        size_t d = 0;
        for (; d + 4 * LANES <= job->padded_dims; d += 4 * LANES) NAMED(add)(job, k, pair, d, 4, shares);
        for (; d < job->padded_dims; d += LANES) NAMED(add)(job, k, pair, d, 1, shares);
    }
}

TARGET static void NAMED(accumulate)(Job *job) {
    for (size_t start = 0; start < job->count; start += TILE) {
        size_t count = job->count - start < TILE ? job->count - start : TILE;
        float best[TILE], shares[TILE];
        for (size_t k = 0; k < job->padded_components; k++) {
            union { float value; int32_t bits; } mean = {(float)job->mass[k] / (start + count)};
            float cut = job->cut + 0.5f * (mean.bits * 0x1p-23f - 127); /* its bits are nearly its log2 */
            job->cuts[k] = cut > LOWEST_CUT ? cut : LOWEST_CUT;
        }
        for (size_t row = 0; row < count; row++) best[row] = -INFINITY;
        NAMED(screen)(job, start, count);
        NAMED(softmax)(job, start, count, NAMED(score)(job, best), best, shares);
        NAMED(add_tile)(job, shares);
    }
}

/* The summed Fisher vector. `factors` is laid out like it: sqrt(w), then anchor - mean, then 1 / sd.
 * Returns whether it is finite. */
TARGET static int NAMED(fisher)(const Job *job, const double *factors, float *restrict out) {
    size_t components = job->components, dims = job->dims, part = components * dims;
    int finite = 1;
    for (size_t k = 0; k < components; k++) {
        const double *sums = job->sums + 2 * k * job->padded_dims, *squares = sums + job->padded_dims;
        size_t at = components + k * dims;
        double mass = job->mass[k], scale = 1 / factors[k];
        out[k] = mass * scale - job->count * factors[k];
        for (size_t d = 0; d < dims; d++) {
            double shift = factors[at + d], precision = factors[at + part + d];
            double first = sums[d] + mass * shift, second = squares[d] + shift * (sums[d] + first);
            out[at + d] = first * precision * scale;
            out[at + part + d] = (second * precision * precision - mass) * (scale * M_SQRT1_2);
        }
    }
    for (size_t i = 0; i < components + 2 * part; i++) finite &= fabsf(out[i]) <= FLT_MAX;
    return finite;
}

/* The signed square root at unit length. The roots' squared length is the sum of the sizes. */
TARGET static void NAMED(improve)(const float *score, size_t length, float *restrict out) {
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t i = 0; i < length; i++) total += fabsf(score[i]);
    float scale = total ? 1 / sqrt(total) : 0;
    for (size_t i = 0; i < length; i++) out[i] = copysignf(sqrtf(fabsf(score[i])) * scale, score[i]);
}

#undef Floats
#undef Ints
#undef Bits
#undef GROUP
#undef LANES
#undef NAMED
#undef TARGET
#undef ADD_DOTS
