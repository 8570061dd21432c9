/* The C kernel: posteriors, sums and Fisher vectors under a diagonal Gaussian mixture, in float32.
 *
 *   kernel.c          the Python module: it checks the arrays, and releases the GIL
 *   kernel_SET.c      one for each instruction set: a few macros, and then kernel_loops.h
 *   kernel_loops.h    the walk over an item's rows, a tile at a time, by one of these two methods:
 *   kernel_sparse.h     when a row matters to few components: screen them, and score what is left
 *   kernel_dense.h      when a row matters to most of them: score every pair
 *   kernel_prepare.h  before either: the root and the PCA of a tile
 *   kernel_finish.h   from the sums to the vector, with an estimate of its error
 *   kernel_vectors.h  arithmetic on a vector of LANES floats
 *
 * A pair is a row and a component. Its score is log2(w p(x)^(1/T)), and its posterior is g.
 * K counts the components and D the columns. K' and D' are those counts padded to a multiple of PANEL.
 */
#pragma once
#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "the kernel rounds by adding a constant, and finds bad rows by their NaNs: it needs IEEE arithmetic"
#endif

enum {
    PANEL = 16,  /* floats in the widest vector, and in a cache line */
    TILE = 256,  /* rows computed together */
    STRIP = 32,  /* rows projected together: with a panel of axes they fit the first-level cache */
    STEP = 4,    /* columns that the screen takes in one turn of its loop */
    UNIT = 32000 /* the length of a vector in 16 bits: no entry and no dot product can overflow */
};
enum { WEIGHTS, MEANS, VARIANCES, PARTS }; /* of a Fisher vector */

/* A mixture as layout.py arranges it, where each array is explained. */
typedef struct {
    size_t components, dims, padded_components, padded_dims;
    bool dense;
    double temperature, rounding;
    const float *origin;        /* (D') */
    const float *peaks;         /* (K') */
    const double *root_weights; /* (K) */
    const float *blurs;         /* (K) */
    const float *row_blurs;     /* (K) */
    const float *first_mean;    /* (D') */
    const float *standard;      /* (K, 2, D') */

    const float *panels; /* (K' / PANEL, D, 2, PANEL), for the dense method */

    const float *gaussians;      /* (K, 2, D'), for the sparse method, like the rest */
    size_t screened_dims;        /* D, padded to a multiple of STEP */
    const int32_t *coefficients; /* (K' / PANEL, screened_dims, PANEL) pairs of int16 */
    const float *bases;          /* (K') */
    const float *lengths;        /* (K') */
    const float *centre;         /* (D') */
    const float *scale;          /* (D') */
    double balance;
} Model;

typedef struct {
    size_t count, row_bytes;
    char type;             /* NumPy's letter: f, d, e or B */
    const char *values;    /* (count, D) */
    const double *weights; /* (count), or NULL. They count relative to their mean. */
} Rows;

/* What is done to rows before the mixture sees them, as layout.py arranges it. */
typedef struct {
    size_t input_dims, dims;
    bool root;
    const double *origin; /* (input_dims), or NULL for zeros */
    const float *axes;    /* (D' / PANEL, input_dims, PANEL), or NULL for no projection */
    size_t stride;
    float *strip; /* (STRIP, stride): the rows on their way */
} Steps;

/* Each row's most likely component, its posterior, and log2 of the row's likelihood. */
typedef struct {
    int64_t *components;
    double *posteriors, *likelihoods;
} Assignment;

/* What the caller wants of a vector. All but the first two are the `FusedOptions` of scorer.py. */
typedef struct {
    bool rounded;  /* whether the rows were rounded on their way to float32 */
    bool improved; /* the signed square root at unit length, in place of the score itself */
    bool parts[PARTS];
    const float *varying; /* (D) */
    double mean_share;
    const double *mean_centre, *mean_scales; /* (D) */
} Finish;

/* One call's memory. The sums are about an anchor: a component's mean in float32, or, for the dense
 * method, the origin. */
typedef struct {
    const Model *model;
    const Steps *steps; /* or NULL, if the rows come prepared */
    size_t stride;      /* D', or more: from one line of the tile or the sums to the next */

    /* Over an item's rows. */
    double total_weight, log2_likelihood;
    double *mass;    /* (K'): of g */
    float *sums;     /* (K', 2, stride): of g (x - anchor), and of g (x - anchor)^2 */
    float *unsure;   /* (K'): of g (1 - g), which is how far a posterior moves with its score */
    float *dropped;  /* (K'): of g, or more, over the pairs that were left out */
    float *pairs;    /* (K'): how many pairs were kept */
    double *row_sum; /* (D'): of the weighted rows themselves, if `wants_row_sum` */
    bool wants_row_sum;
    const float *varying; /* (D): 0 for a column that is to be set to its mean; or NULL, if none is */

    /* For one tile. */
    float *prepared;     /* (TILE, D): the result of the steps */
    float *tile;         /* (TILE, stride): x - origin */
    float weights[TILE]; /* with a mean of 1 over the item */
    float best[TILE];    /* each row's highest score */
    float totals[TILE];  /* each row's sum of 2^(score - best) */
    float *scores;       /* room for every pair */

    /* For the sparse method. */
    uint32_t *terms;      /* (D' / STEP, GROUP, STEP) pairs of int16, for the rows being screened */
    float *cuts;          /* (K'): log2 of the posterior under which a pair is left out */
    uint32_t *kept;       /* (TILE / 32, K'): a bit for each pair that passed the screen */
    uint32_t *ends;       /* (K'): where each component's pairs end in `scores` and in these two lists */
    uint32_t *pair_rows;  /* each pair's row in the tile */
    float *pair_unsure;   /* each pair's g (1 - g) */

    /* For the dense method. */
    float *posteriors; /* (K' / GROUP, TILE, GROUP) */
    float *columns;    /* (TILE, 2, LANES): some columns of the tile, and their squares */
} Work;

typedef struct {
    const char *name;
    void (*prepare)(const Steps *, Rows, float *out);
    void (*accumulate)(Work *, Rows, float tolerance);
    void (*assign)(Work *, Rows, Assignment);
    void (*finish)(const Work *, const Finish *, float *vector, float *errors);
} InstructionSet;

extern const InstructionSet avx512vnni, avx512, avx2, baseline;

static inline size_t padded(size_t size) { return (size + PANEL - 1) / PANEL * PANEL; }

static inline Rows rows_between(Rows rows, size_t start, size_t stop) {
    rows.count = stop - start;
    rows.values += start * rows.row_bytes;
    if (rows.weights) rows.weights += start;
    return rows;
}

/* Whether this thread treats subnormal floats as zero. On x86-64 each can cost a hundred cycles. */
static inline void flush_subnormals(__attribute__((unused)) bool flush) {
#ifdef __x86_64__
    _mm_setcsr((_mm_getcsr() & ~0x8040) | (flush ? 0x8040 : 0));
#endif
}
